"""Data-parallel training: `torchrun --nproc-per-node 2 examples/ddp_training.py`.

It needs `burstwire[torch]`. torch finds the backend by its name, so there is nothing to import.
"""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

STEPS, BATCH, FEATURES = 100, 64, 16


def main():
    dist.init_process_group("burstwire")
    torch.manual_seed(dist.get_rank())
    truth = torch.linspace(-1, 1, FEATURES).unsqueeze(0)
    model = DistributedDataParallel(torch.nn.Linear(FEATURES, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(STEPS):
        inputs = torch.randn(BATCH, FEATURES)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs @ truth.T)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if not torch.allclose(model.module.weight, truth, atol=1e-3):
        sys.exit("the model has not learnt the weights that made its data")
    if dist.get_rank() == 0:
        print(f"Trained for {STEPS} steps on {dist.get_world_size()} ranks, and the weights are right.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
