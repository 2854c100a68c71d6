"""Whole training programs, with ranks 0 and 1 in one network namespace and rank 2 in another."""

import json
import signal

import pytest

from tests.support import needs, netns
from tests.torch import launch

pytestmark = pytest.mark.timeout(2 * launch.PATIENCE)

TORCHRUN = "-m", "torch.distributed.run"
PROGRAM = "-m", "tests.torch.training"


def findings(folder):
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


@pytest.fixture(scope="module")
def nodes():
    needs.require_namespaces()
    with netns.pair() as ends:
        yield ends


@pytest.fixture(scope="module")
def compared(nodes, tmp_path_factory):
    """The losses, and each rank's standard error.

    torchrun's own can have a traceback: node 0 may close its store while node 1 is in the last barrier.
    """
    (a, b), folder = nodes, tmp_path_factory.mktemp("losses")
    torchrun = *TORCHRUN, "--nnodes=2", f"--master-addr={a.ipv4}", "--tee=2", f"--log-dir={folder}"
    program = *PROGRAM, "compare", folder
    with (
        launch.started(a, *torchrun, "--node-rank=0", "--nproc-per-node=2", *program) as finish_a,
        launch.started(b, *torchrun, "--node-rank=1", "--nproc-per-node=1", *program) as finish_b,
    ):
        finish_a()
        finish_b()
    return findings(folder), [path.read_text() for path in folder.rglob("stderr.log")]


@pytest.fixture(scope="module")
def killed(nodes, tmp_path_factory):
    (a, b), folder = nodes, tmp_path_factory.mktemp("errors")
    _, errors = launch.run(a, *PROGRAM, "kill", folder, a.ipv4, a.path, a.path, b.path)
    return findings(folder), errors


@pytest.mark.parametrize(("kind", "rounding"), [("ddp", 1e-5), ("fsdp", 1e-5), ("fsdp-bfloat16", 2e-2)])
def test_the_losses_are_those_on_gloo(compared, kind, rounding):
    for rank in range(3):
        losses = compared[0][str(rank)]
        ours = losses["burstwire"][kind]
        assert ours == pytest.approx(losses["gloo"][kind], rel=rounding)
        assert ours[-1] < ours[0]


def test_training_ends_with_no_traceback(compared):
    assert len(compared[1]) == 3
    assert "Traceback" not in "".join(compared[1])


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_rank_killed_in_backward_is_an_error_on_every_survivor(killed, kind, victim):
    found, errors = killed
    assert found[f"{kind}-{victim}-codes"] == [-signal.SIGKILL if rank == victim else 0 for rank in range(3)]
    assert "Traceback" not in errors
    for rank in {0, 1, 2} - {victim}:
        error = found[f"{kind}-{victim}-{rank}"]
        if kind == "ddp" and not error["classes"]:
            # DDP takes the error from a future in C++, which keeps only its text.
            assert "PeerLost" in error["text"]
            assert f"lost rank {victim}:" in error["text"]
        else:
            assert error["classes"] == ["PeerLost", "DistBackendError"]
            assert victim in error["ranks"]


def test_the_example(isolated):
    output, errors = launch.run(
        isolated,
        *TORCHRUN,
        "--master-addr=127.0.0.1",
        "--master-port=29500",
        "--nproc-per-node=2",
        "examples/ddp_training.py",
    )
    assert output.startswith("Trained for 100 steps on 2 ranks")
    assert "Traceback" not in errors
