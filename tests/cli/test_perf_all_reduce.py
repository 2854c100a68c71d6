import json
import re

import pytest

from tests.cli.support import assert_succeeded, run

ALL_REDUCE = ("perf", "--all-reduce", "--duration", "1ms")


def test_the_table():
    done = run(*ALL_REDUCE)
    assert_succeeded(done)
    assert b"2 ranks on 1 host" in done.stdout
    assert len(re.findall(rb"[\d.]+ us +[\d.]+ GB/s", done.stdout)) == 6


def test_json_with_three_ranks_that_share_no_memory():
    done = run(*ALL_REDUCE, "--json", "--ranks", "3", "--transport", "tcp")
    assert_succeeded(done)
    found = json.loads(done.stdout)
    assert (found["ranks"], found["hosts"]) == (3, 3)
    assert [entry["size"] for entry in found["all_reduce"] if entry["microseconds"] > 0][::5] == [8, 64 << 20]


@pytest.mark.parametrize(
    "args",
    [
        ("perf", "--ranks", "2"),
        (*ALL_REDUCE, "--listen", "127.0.0.1:0"),
        (*ALL_REDUCE, "--ranks", "2", "127.0.0.1:1"),
    ],
)
def test_options_that_do_not_go_together(args):
    done = run(*args)
    assert (done.returncode, "--ranks" in done.stderr) == (2, True)
