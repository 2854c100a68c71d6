"""The transport on Soft-RoCE: two suites in one guest, and a lossy link between two guests."""

import json
import re
import sys

import pytest

from tests.rdma import lab

pytestmark = pytest.mark.timeout(1800)

# Plugins that the suites do not use take seconds to import in a guest.
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", "-p", "no:benchmark"]


def test_the_suites_pass_over_verbs(guest_image):
    suites = ["tests/conformance", "tests/rdma/device", "--transport", "verbs", "--host", lab.ADDRESSES[0]]
    result = lab.run([*PYTEST, "--tb=short", *suites], timeout=1700)
    assert result.status == 0
    assert re.search(r"^\d{3} passed, \d+ deselected in ", result.output, re.MULTILINE)


def test_two_hosts_settle_on_the_smaller_mtu_and_lose_nothing(guest_image):
    guests = [lab.Guest([sys.executable, "-m", "tests.rdma.joined"], mtu, loss=2) for mtu in (4200, 1500)]
    results = lab.run_guests(*guests, timeout=900)
    assert [result.status for result in results] == [0, 0]
    seen = [json.loads(line) for result in results for line in re.findall(r"^seen (.*)", result.output, re.M)]
    # One connection began over UDP and one on the fabric, and each has two ends.
    assert [(end["transport"], end["mtu"]) for end in seen] == [("verbs", 1024)] * 4
    assert all(end["resends"] > 0 for end in seen)
    assert {end["rc_mtu"] for end in seen} - {0} == {1024}
    assert sum(end["rdma_bytes_received"] for end in seen) > 0
