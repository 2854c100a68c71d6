"""The commands on a host that has an RDMA device."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.timeout(600)


def test_perf_measures_verbs_with_its_own_peer(transport):
    options = ["--transport", transport, "--duration", "0.1", "--bulk-size", "65536", "--json"]
    output = subprocess.check_output([sys.executable, "-m", "burstwire", "perf", *options])
    [result] = json.loads(output)["transports"]
    assert (result["transport"], result["available"]) == ("verbs", True)
