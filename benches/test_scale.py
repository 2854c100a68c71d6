"""The scale benchmark runs, and judges what it finds."""

import json
import subprocess
import sys

from benches import scale
from benches.compare.launch import ROOT


def test_it_counts_what_connections_use():
    argv = [sys.executable, "-m", "benches.scale", "50", "--idle", "0.05", "--json"]
    (run,) = json.loads(subprocess.check_output(argv, cwd=ROOT))["runs"]
    for side in scale.SIDES:
        assert run[side]["descriptors"] == 0
        assert run[side]["packets_each"] >= 2


def test_either_side_can_miss_a_target():
    lean = {"descriptors": 0, "bytes_each": 4096, "packets_each": 4}
    heavy = {"descriptors": 1, "bytes_each": 4097, "packets_each": 9}
    good = {"cpu_us_each": 100, "client": lean, "server": lean}
    assert list(scale.judge([good, dict(good)]).values()) == [True] * 4
    for side in scale.SIDES:
        assert list(scale.judge([good, good | {"cpu_us_each": 151, side: heavy}]).values()) == [False] * 4
