"""Runs the tests of `rust/verbs` that need a device, on Soft-RoCE."""

import json
import re
import shlex
import subprocess

import pytest

from tests.rdma import image, lab
from tests.support import needs

pytestmark = pytest.mark.timeout(600)

# Root is bound by the limit too, once it has given up the capability.
LIMITED = ["setpriv", "--bounding-set=-ipc_lock", "prlimit", "--memlock=65536"]


@pytest.fixture(scope="module")
def programs(guest_image):
    needs.require_tool("cargo")
    command = ["cargo", "test", "-p", "burstwire-verbs", "--tests", "--no-run", "--message-format=json"]
    listing = subprocess.run(command, cwd=image.ROOT, stdout=subprocess.PIPE, check=True).stdout
    messages = map(json.loads, listing.splitlines())
    return {
        message["target"]["name"]: message["executable"] for message in messages if message.get("executable")
    }


def selection(program, *filters):
    """The command that runs these tests, and how many they are."""
    command = [program, "--ignored", "--test-threads=1", *filters]
    count = subprocess.check_output([*command, "--list"], text=True).count(": test\n")
    assert count > 0
    return command, count


def passed(result):
    assert result.status == 0
    return [int(count) for count in re.findall(r"test result: ok\. (\d+) passed", result.output)]


def test_in_one_guest(programs):
    device, device_count = selection(programs["device"])
    limited, limited_count = selection(programs["guest"], "limited::")
    alone, alone_count = selection(programs["guest"], "alone::")
    script = " && ".join(map(shlex.join, [device, LIMITED + limited, alone]))
    assert passed(lab.run(script, timeout=300)) == [device_count, limited_count, alone_count]


def test_between_guests_with_different_mtus_and_loss(programs):
    command, count = selection(programs["guest"], "joined::")
    guests = [lab.Guest(command, mtu=mtu, loss=2) for mtu in (4200, 1500)]
    assert [passed(result) for result in lab.run_guests(*guests, timeout=300)] == [[count], [count]]
