"""PyTorch's own tests of `torch.distributed`, with Gloo as the measure of what a CPU backend can pass."""

import json

import pytest

from tests.torch import launch

pytestmark = pytest.mark.timeout(2 * launch.PATIENCE)


def outcomes(namespace, *args, only=""):
    output, _ = launch.run(namespace, "-m", "tests.torch.pytorch_suite", *args, ONLY=only)
    return json.loads(output.splitlines()[-1])


def passed(outcomes):
    return {name for name, outcome in outcomes.items() if outcome == "passed"}


def test_what_gloo_passes(isolated):
    ours, gloo = outcomes(isolated, "gloo", 2, "burstwire", "gloo").values()
    behind = {name: ours[name] for name in passed(gloo)}
    # torch's C++ logs the name from an enum, in which every backend but its own is "custom".
    assert "'custom' != 'burstwire'" in behind.pop("test_ddp_logging_data_cpu")
    assert not behind, "\n".join(f"{name}: {outcome}" for name, outcome in behind.items())
    assert len(passed(ours)) >= 85


def test_subgroups_and_all_to_all(isolated):
    """The suite has these for MPI and not for Gloo, and a subgroup needs a third rank."""
    ours = outcomes(isolated, "mpi", 3, "burstwire", only="group,all_to_all")["burstwire"]
    failed = {name: outcome for name, outcome in ours.items() if outcome not in ("passed", "skipped")}
    assert not failed, "\n".join(f"{name}: {outcome}" for name, outcome in failed.items())
    assert {"test_all_reduce_group_sum", "test_all_to_all_single_unequal_split_group"} <= passed(ours)
    assert len(passed(ours)) >= 40
