"""The policy of `connect(wait=True)`, on a clock that the test moves, and a wait that the exit ends."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

import burstwire as bw
from burstwire._node import retry as policy
from burstwire.errors import unreachable

LIMITS = bw.params.Registry({}).limits
NO_PORT = unreachable("cannot connect to [::1]:7: nothing listens on that port", transient=True)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(policy, "time", clock)
    return clock


def test_the_pauses_double_to_the_cap_and_differ_between_calls():
    calls = [policy.Retry(True, None) for _ in range(10)]
    schedules = {tuple(call.next_pause(LIMITS) for _ in range(9)) for call in calls}
    assert len(schedules) > 1
    for pauses in schedules:
        for pause, base in zip(pauses, [0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1, 1, 1], strict=True):
            assert base <= pause < 1.5 * base


def test_the_last_try_comes_just_before_the_timeout(clock):
    retry, limits = policy.Retry(True, 5), bw.params.Registry({}, reply_time=60).limits
    assert retry.absorbs(NO_PORT)
    clock.now += retry.next_pause(limits)
    assert 4.8 < clock.now < 5
    retry.begin_try()
    clock.now += retry.next_pause(limits)
    with pytest.raises(bw.Timeout, match=r"^cannot connect to \[::1\]:7: timed out .*nothing listens"):
        retry.begin_try()


@pytest.mark.parametrize(("began", "cause"), [(4.99, "nothing listens"), (1, "no answer")])
def test_only_a_long_silence_replaces_the_last_cause(clock, began, cause):
    retry = policy.Retry(True, 5)
    assert retry.absorbs(NO_PORT)
    clock.now = began
    retry.begin_try()
    clock.now = 5
    assert retry.absorbs(bw.Timeout("cannot connect to [::1]:7: timed out"))
    with pytest.raises(bw.Timeout, match=f"last cause: {cause}"):
        retry.begin_try()


def test_a_thread_that_waits_ends_quietly_at_exit():
    code = """
import threading, time, burstwire as bw
theirs = bw.Endpoint()
threading.Thread(target=lambda: bw.connect(f"{theirs.address}/7", wait=True), daemon=True).start()
while theirs.stats()["requests_refused"] < 2:
    time.sleep(0.01)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
