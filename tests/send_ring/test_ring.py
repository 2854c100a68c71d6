"""The Rust send ring, driven over its scripted device."""

import collections
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import burstwire as bw
from tests.support.peer import Local

threads = Local()

Request = collections.namedtuple("Request", "slot signalled failed", defaults=[False])


@st.composite
def shapes(draw):
    size = draw(st.integers(2, 12) | st.integers(2, 600))
    return size, draw(st.integers(1, size - 1))


class RingModel(RuleBasedStateMachine):
    """The ring beside two plain queues: requests that the device still has, and those it has finished.

    The model leaves it to the ring when to poll. It learns that from the ring's length, and checks that
    slots were freed only by completions, oldest first.
    """

    auto_complete = False

    @initialize(shape=shapes(), max_inline=st.integers(1, 16))
    def create(self, shape, max_inline):
        self.size, self.burst, self.max_inline = *shape, max_inline
        self.ring = bw.SendRing(*shape, max_inline=max_inline, auto_complete=self.auto_complete, record=True)
        self.unfinished, self.finished = collections.deque(), collections.deque()
        self.head = self.tail = self.failing = 0
        self.counts = collections.Counter()

    def held(self):
        return [*self.finished, *self.unfinished]

    def completions_ready(self):
        return any(request.signalled or request.failed for request in self.finished)

    def blocked(self):
        return len(self.held()) == self.size - 1 and not self.completions_ready()

    def posted(self, data, signal):
        self.head = (self.head + 1) % self.size
        request = Request(self.head, signal or self.head % self.burst == 0)
        inline = len(data) <= self.max_inline
        (self.finished if self.auto_complete else self.unfinished).append(request)
        self.counts.update(posts=1, signalled=request.signalled, inlined=inline)
        return request.slot, request.signalled, inline, data

    def post_failed(self):
        self.failing -= 1
        self.counts.update(failed_posts=1)

    def follow_polls(self):
        """Free what the ring has freed. Returns the number of completions that this took."""
        taken, freed = 0, None
        for _ in range(len(self.held()) - len(self.ring)):
            assert self.finished, "a slot was freed while the device still had it"
            freed = self.finished.popleft()
            if freed.signalled or freed.failed:
                taken, self.tail = taken + 1, freed.slot
                self.counts.update(completions=1, failed_completions=freed.failed)
        assert freed is None or freed.slot == self.tail, "a slot was freed without a completion"
        return taken

    @rule(data=st.binary(max_size=20), signal=st.booleans())
    def post(self, data, signal):
        log = []
        if self.blocked():
            with pytest.raises(bw.Timeout):
                self.ring.post(data, signal=signal, timeout=0)
        elif self.failing:
            with pytest.raises(OSError) as caught:  # noqa: PT011
                self.ring.post(data, signal=signal, timeout=0)
            assert not isinstance(caught.value, bw.Timeout)
            self.post_failed()
        else:
            slot = self.ring.post(data, signal=signal, timeout=0)
            log.append(self.posted(data, signal))
            assert slot == self.head
        assert self.ring.take_log() == log
        self.follow_polls()

    @rule(share=st.floats(0, 1.5))
    def post_a_run(self, share):
        for _ in range(int(share * self.size)):
            if self.blocked():
                break
            self.post(b"run", False)

    @precondition(lambda self: not self.failing)
    @rule(count=st.integers(1, 3))
    def fail_posts(self, count):
        self.ring.fail_posts(count)
        self.failing = count

    @precondition(lambda self: not self.auto_complete)
    @rule(count=st.integers(0, 4) | st.integers(0, 700), error=st.booleans())
    def complete(self, count, error):
        expected = min(count, len(self.unfinished))
        assert self.ring.complete(count, error=error) == expected
        self.finished.extend(self.unfinished.popleft()._replace(failed=error) for _ in range(expected))

    @rule()
    def poll(self):
        ready, taken = self.completions_ready(), self.ring.poll()
        assert taken == self.follow_polls()
        assert (taken > 0) == ready

    @rule()
    def flush(self):
        held, blocked = self.held(), self.blocked()
        unsignalled = bool(held) and not held[-1].signalled
        try:
            self.ring.flush(timeout=0)
            outcome = "done"
        except bw.Timeout:
            outcome = "timeout"
        except OSError:
            assert self.failing
            self.post_failed()
            outcome = "failed"
        if log := self.ring.take_log():
            assert log == [self.posted(b"", True)]
        # A failed request completes by itself, so after one the extra request is optional.
        if held and not held[-1].failed and outcome != "failed":
            assert bool(log) == (unsignalled and not blocked)
        self.follow_polls()
        if outcome == "done":
            assert len(self.ring) == 0
        if outcome == "timeout":
            assert self.unfinished

    @invariant()
    def agrees_with_the_model(self):
        slots = [request.slot for request in self.held()]
        assert len(self.ring) == len(slots) == len(set(slots)) <= self.size - 1
        assert (self.ring.head, self.ring.tail) == (self.head, self.tail)
        names = ["posts", "signalled", "inlined", "completions", "failed_posts", "failed_completions"]
        assert self.ring.stats() == {name: self.counts[name] for name in names}

    @invariant()
    def a_full_ring_has_a_completion_to_wait_for(self):
        if len(self.ring) == self.size - 1:
            assert any(request.signalled for request in self.held())

    @rule()
    def a_working_device_unblocks_the_ring(self):
        if not self.auto_complete:
            self.complete(self.size, False)
        assert not self.blocked()
        self.post(b"", False)


class PromptRingModel(RingModel):
    auto_complete = True


TestLateCompletions = RingModel.TestCase
TestPromptCompletions = PromptRingModel.TestCase
TestLateCompletions.settings = settings(max_examples=150, stateful_step_count=40, deadline=None)
TestPromptCompletions.settings = settings(max_examples=50, stateful_step_count=40, deadline=None)


@pytest.mark.parametrize(
    ("size", "burst", "signalled", "tails"),
    [
        (500, 50, list(range(50, 551, 50)), {500: 50, 550: 100}),
        (8, 4, [4, 8, 12], {8: 4, 12: 0}),
        (10, 4, [4, 8, 10, 14, 18], {10: 4, 14: 8, 18: 0}),
        (8, 7, [7, 8, 15], {8: 7, 15: 0}),
    ],
)
def test_vectors(size, burst, signalled, tails):
    """The device finishes a request only when the ring is full, so each poll finds one completion."""
    ring, moves = bw.SendRing(size, burst, auto_complete=False, record=True), {}
    assert (ring.size, ring.burst, ring.head, ring.tail) == (size, burst, 0, 0)
    for number in range(1, max(tails) + 1):
        before = ring.tail
        while True:
            try:
                assert ring.post(timeout=0) == number % size
                break
            except bw.Timeout:
                assert ring.complete(1) == 1
        if ring.tail != before:
            moves[number] = ring.tail
    assert [number for number, entry in enumerate(ring.take_log(), 1) if entry[1]] == signalled
    assert moves == tails


@settings(deadline=None)
@given(shapes())
def test_any_shape_keeps_going(shape):
    size, burst = shape
    ring = bw.SendRing(size, burst)
    assert [ring.post(timeout=0) for _ in range(3 * size)] == [n % size for n in range(1, 3 * size + 1)]
    assert ring.stats()["signalled"] == 3 * len(range(0, size, burst))


@pytest.mark.parametrize(("size", "burst"), [(8, 0), (8, 8), (8, 9), (500, 501), (1, 1), (8, -1)])
def test_a_burst_that_cannot_work_is_refused(size, burst):
    with pytest.raises(bw.ConfigError) as caught:
        bw.SendRing(size, burst)
    assert str(size) in str(caught.value)
    assert str(burst) in str(caught.value)


def test_a_failed_post_does_not_lose_the_signal():
    ring = bw.SendRing(8, 4, record=True)
    assert [ring.post() for _ in range(3)] == [1, 2, 3]
    ring.fail_posts(1)
    with pytest.raises(OSError):  # noqa: PT011
        ring.post()
    assert ring.head == 3
    assert [ring.post(timeout=0) for _ in range(6)] == [4, 5, 6, 7, 0, 1]
    assert [slot for slot, signalled, *_ in ring.take_log() if signalled] == [4, 0]


def test_an_error_flush_of_a_full_ring_does_not_overrun():
    ring = bw.SendRing(500, 50, auto_complete=False)
    for _ in range(499):
        ring.post()
    assert ring.complete(499, error=True) == 499
    assert sum(iter(ring.poll, 0)) == ring.stats()["failed_completions"] == 499
    assert len(ring) == 0


def test_flush_confirms_trailing_sends():
    ring = bw.SendRing(500, 50, record=True)
    for _ in range(53):
        ring.post(b"x")
    assert (ring.poll(), len(ring)) == (1, 3)
    ring.flush()
    ring.flush()
    assert (ring.head, ring.tail, len(ring)) == (54, 54, 0)
    assert [(slot, signalled, data) for slot, signalled, _, data in ring.take_log()[53:]] == [(54, True, b"")]


def test_inline_goes_by_the_whole_length():
    ring = bw.SendRing(8, 4, max_inline=64, record=True)
    for size in (63, 64, 65):
        ring.post(bytearray(size))
    assert [inline for _, _, inline, _ in ring.take_log()] == [True, True, False]


def test_a_full_ring_waits_for_the_deadline_and_names_head_and_tail():
    ring = bw.SendRing(8, 4, auto_complete=False)
    for _ in range(7):
        ring.post()
    ring.complete(4)
    for _ in range(4):
        ring.post()
    started = time.monotonic()
    with pytest.raises(bw.Timeout, match=r"head\D*3\b.*tail\D*4\b"):
        ring.post(timeout=0.05)
    assert time.monotonic() - started >= 0.05


@pytest.mark.parametrize("call", ["post", "flush"])
def test_a_waiting_call_has_released_the_lock(call):
    ring = bw.SendRing(4, 3, auto_complete=False)
    for _ in range(3):
        ring.post()
    waiting = threads.start(getattr(ring, call))
    assert not waiting.done(0.05)
    assert (len(ring), ring.poll()) == (3, 0)
    ring.complete(3)
    waiting.result()
    assert ring.tail == 3


def test_threads_never_share_a_slot():
    size, burst, count = 16, 5, 2000
    ring = bw.SendRing(size, burst, auto_complete=False, record=True)

    def post(thread):
        return [ring.post(b"%d %d" % (thread, number), timeout=30) for number in range(count)]

    posters, finished = [threads.start(post, thread) for thread in range(4)], 0
    while not all(poster.done() for poster in posters):
        assert ring.stats()["posts"] - finished <= size - 1
        finished += ring.complete(7)
        ring.poll()
        time.sleep(0)

    log = ring.take_log()
    slots = [number % size for number in range(1, 4 * count + 1)]
    assert [entry[:2] for entry in log] == [(slot, slot % burst == 0) for slot in slots]
    for thread, poster in enumerate(posters):
        own = [(slot, data) for slot, _, _, data in log if data.startswith(b"%d " % thread)]
        assert own == [(slot, b"%d %d" % (thread, number)) for number, slot in enumerate(poster.result())]
