"""The programs of `test_training`, which write their findings as JSON files into a folder."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import burstwire as bw
from tests.support import netns

STEPS, WIDTH = 8, 256


def train(kind, *, dies=False):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(4)]
    model = nn.Sequential(*blocks, nn.Linear(WIDTH, 1))
    if kind == "ddp":
        # Small buckets put several reductions in flight.
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1)
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        policy = MixedPrecisionPolicy(torch.bfloat16 if kind == "fsdp-bfloat16" else None)
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    # Each rank has its own data, so a wrong reduction changes the losses.
    torch.manual_seed(1 + dist.get_rank())
    inputs = torch.randn(32, WIDTH)
    for step in range(STEPS):
        if dies and step == 3:
            blocks[1][1].register_full_backward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        loss = nn.functional.mse_loss(model(inputs).float(), inputs[:, :1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def compare(folder):
    """One rank under torchrun. The last group is left to the interpreter's exit, as many programs do."""
    losses = {}
    for backend in ("gloo", "burstwire"):
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group(backend)
        losses[backend], calls = {}, dist.group.WORLD._get_sequence_number_for_group
        for kind in ("fsdp", "fsdp-bfloat16", "ddp"):
            before = calls()
            losses[backend][kind] = train(kind)
            assert calls() - before > STEPS, f"{kind} has not used the group of {backend}"
        del calls
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(losses))


def train_until_lost(path, kind, rank, victim):
    dist.init_process_group("burstwire", rank=rank, world_size=3)
    try:
        train(kind, dies=rank == victim)
    except Exception as error:
        classes = [each.__name__ for each in (bw.PeerLost, dist.DistBackendError) if isinstance(error, each)]
        found = {"classes": classes, "text": str(error), "ranks": list(getattr(error, "ranks", ()))}
        path.write_text(json.dumps(found))
    # Of the two survivors, one tidies up and one does not.
    if rank == 1:
        dist.destroy_process_group()


def kill(folder, address, *namespaces):
    """Forks the ranks itself, since torchrun would end the survivors before they could notice."""
    # An optimizer imports much on its first use, which this saves the ranks.
    torch.optim.SGD([torch.zeros(1)])
    for port, (kind, victim) in enumerate([("ddp", 0), ("ddp", 2), ("fsdp", 0), ("fsdp", 2)], start=29500):
        os.environ |= {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
        pids = []
        for rank, path in enumerate(namespaces):
            if pid := os.fork():
                pids.append(pid)
                continue
            with netns.Namespace(os.open(path, os.O_RDONLY)).entered():
                train_until_lost(Path(folder, f"{kind}-{victim}-{rank}.json"), kind, rank, victim)
            sys.exit()
        codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
        Path(folder, f"{kind}-{victim}-codes.json").write_text(json.dumps(codes))


if __name__ == "__main__":
    {"compare": compare, "kill": kill}[sys.argv[1]](*sys.argv[2:])
