"""The examples run alone, from any folder, and check their own results."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("chosen", ["auto", "udp"])
@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("echo_server.py", "Echoed 3000 messages for 150 clients"),
        ("learner_and_actors.py", "Learnt from 3 actors, and lost 1 on the way"),
        ("numpy_pipeline.py", "Received 60 arrays from 3 producers"),
        ("surviving_a_death.py", "3 of 4 ranks finished, with the weights [ 2. -1.]"),
    ],
)
def test_an_example(tmp_path, name, result, chosen):
    env = os.environ | {
        "BURSTWIRE_TRANSPORT": chosen,
        "BURSTWIRE_SECRET": "" if chosen == "auto" else "sesame",
    }
    argv = [sys.executable, EXAMPLES / name]
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith(result)
