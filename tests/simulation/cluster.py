"""Endpoints with no threads, and the scheduler that stands in for those."""

import heapq
import itertools
import math
import random

from burstwire import _core
from burstwire._node.dial import Attempt, Target
from burstwire._node.runtime import Options, Runtime
from burstwire.address import Address
from burstwire.listener import Listener
from burstwire.params import Registry

NEVER = 2**64 - 1
MICROSECOND, MILLISECOND, SECOND = 10**3, 10**6, 10**9
#: No honest work needs this many polls of one endpoint while the clock stands still.
_SPIN = 20_000


class Violation(AssertionError):
    """A promise was broken."""


class Node:
    """One life of a process with one endpoint. It runs only when its real threads would be woken."""

    def __init__(self, cluster, port, secret=None, **params):
        self.cluster, self.port = cluster, port
        options = Options(secret, False, cluster.network, Registry({}, **params))
        self.runtime = Runtime(Address("127.0.0.1", port), options, cluster.random.randbytes)
        self.core = self.runtime.core
        self.address = str(self.runtime.route)
        #: Until then nothing runs, as after SIGSTOP.
        self.stopped_until = 0
        #: Until then only Rust runs, as while the GIL is held.
        self.busy_until = 0
        self.due = NEVER
        self._ticket, self._manager_due = None, NEVER
        self._polled_at = self._polls = 0
        cluster.nodes[port] = self

    def program(self):
        """The user's code, which runs after every step."""

    def listen(self, on_request=None):
        self._listener = Listener(self.runtime, 0, on_request, lambda: None)
        return self._listener

    def dial(self, port, private_data=b"", on_done=lambda: None):
        target = Target(f"127.0.0.1:{port}", [_core.Route.ip("127.0.0.1", port, 0)], 0, private_data)
        attempt = Attempt(self.runtime, target, on_done)
        attempt.start()
        self.wake()
        return attempt

    def wake(self):
        self.cluster.schedule(self, self.cluster.now)

    def run_for(self, duration):
        """Lets time pass, after the test has made calls on this endpoint."""
        self.wake()
        self.cluster.run_for(duration)

    def run_manager(self):
        return self.runtime.driver.run_round(0)

    def step(self, now):
        """Returns when it next has something to do."""
        if now < self.stopped_until:
            return self.stopped_until
        due = self._poll(now)
        if now >= self.busy_until:
            if (ticket := self.core.ticket()) != self._ticket or now >= self._manager_due:
                self._ticket, seconds = ticket, self.run_manager()
                self._manager_due = NEVER if seconds is None else math.ceil(seconds * SECOND) + 1
            self.program()
            due = self._poll(now)
        python_due = now if self.core.ticket() != self._ticket else self._manager_due
        if now < self.busy_until:
            python_due = self.busy_until
        return min(due, python_due, self.cluster.network.next_arrival_ns(self.port))

    def _poll(self, now):
        if now != self._polled_at:
            self._polled_at, self._polls = now, 0
        while self._polls < _SPIN:
            self._polls += 1
            if (due := self.core.drive()) > now:
                return due
        raise Violation(f"{self.address} spins without making progress")

    def kill(self):
        """As SIGKILL: the port closes, and no peer is told."""
        network = self.cluster.network
        network.set_partition({self.port}, True)
        self.runtime.abort()
        self.core.stop()  # `abort` leaves this to a close that has already begun.
        network.set_partition({self.port}, False)
        self.leave()

    def leave(self):
        del self.cluster.nodes[self.port]
        self.due = None


class Cluster:
    def __init__(self, seed, **conditions):
        self.network = _core.SimNetwork(seed, virtual_time=True, **conditions)
        self.random = random.Random(seed)
        self.now = self.network.now_ns
        self.nodes = {}
        self.steps = 0
        self._agenda = []
        self._order = itertools.count()

    def schedule(self, node, at):
        if at < node.due:
            node.due = at
            heapq.heappush(self._agenda, (at, next(self._order), node))

    def after(self, delay, action):
        heapq.heappush(self._agenda, (self.now + delay, next(self._order), action))

    def run_for(self, duration):
        end, agenda, network = self.now + duration, self._agenda, self.network
        while True:
            for at, port in network.take_woken():
                self.schedule(self.nodes[port], at)
            if not agenda or agenda[0][0] > end:
                return self._advance(end)
            at, _, item = heapq.heappop(agenda)
            if not isinstance(item, Node):
                self._advance(at)
                item()
            elif item.due == at:
                self._advance(at)
                self.steps += 1
                item.due = NEVER
                self.schedule(item, item.step(self.now))

    def run_until(self, done, limit):
        """Returns whether `done()` came true within `limit`. It looks ever more rarely."""
        end, stride = self.now + limit, MILLISECOND
        while not done():
            if self.now >= end:
                return False
            self.run_for(min(stride, end - self.now))
            stride *= 2
        return True

    def close(self):
        for node in list(self.nodes.values()):
            node.kill()
        self._agenda.clear()

    def _advance(self, at):
        if at > self.now:
            self.now = at
            self.network.advance_to(at)
