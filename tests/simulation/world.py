"""One seed: random programs under random faults, then a network that heals, then a clean end."""

import contextlib
import hashlib
import itertools
import random
from collections import Counter

import burstwire as bw
from tests.simulation.cluster import MICROSECOND, MILLISECOND, NEVER, SECOND, Cluster, Violation
from tests.simulation.model import AMPLE, Call, Host

_NOISE = random.Random(0).randbytes(1 << 20)
_FAULTS = {"loss": 0.3, "duplicate": 0.2, "reorder": 0.5, "corrupt": 0.05}
#: The longest one-way delay is 20 ms, and reordering can triple it.
_SLACK = 300 * MILLISECOND
#: The default retries of a handshake end within this time, and so does every wait that follows them.
_HANDSHAKE = 25 * SECOND
_EPOCH_BITS = 9

#: The weight of each action. A seed leaves out about half of the second kind, which lets the rest go deeper.
_USUAL = {"send": 30, "dial": 4}
_OPTIONAL = {
    "flush": 4,
    "pause_reader": 3,
    "cancel_send": 3,
    "send_long": 0.5,
    "isend": 4,
    "irecv": 3,
    "cancel_transfer": 3,
    "watch": 1,
    "shutdown": 1,
    "close": 2,
    "close_now": 1,
    "cross_closes": 2,
    "abort": 1,
    "withdraw": 2,
    "pause_accept": 1,
    "change_faults": 2,
    "change_mtu": 1.5,
    "partition": 2,
    "detour": 2,
    "rebind": 2,
    "stop": 1,
    "hold_gil": 1,
    "restart": 1,
    "exit": 0.7,
}


class World:
    """Its methods can also be called one by one, to script a scenario."""

    def __init__(self, seed, *, echo=False):
        self.random = pick = random.Random(f"world {seed}")
        self.delay = pick.choice((5, 50, 50, 500, 3000, 20_000)) * MICROSECOND
        self.peer_timeout = pick.choice((6, 10)) * SECOND
        self.mtu, self.mtu_changed = pick.choice((1472, 1472, 8972)), False
        self.cluster = Cluster(seed, delay=self.delay / SECOND, mtu=self.mtu)
        self.network = self.cluster.network
        self.ports = range(1, pick.choice((2, 2, 2, 3, 4)) + 1)
        self.secret = pick.choice((None, b"secret"))
        self.calls, self.trace, self.totals = [], [], Counter()
        self._echo = echo
        #: `(ports, start, end)` of each time that the ports could not talk to each other, or one to anybody.
        self._outages = []
        #: The same for a held GIL, which stops handshakes only.
        self._holds = []
        self._cuts = Counter()
        #: `(inner, outer)` where a NAT lies between two ports, so that only the first can dial the second.
        self._nats, self._outside_ports = set(), itertools.count(1000)
        self._healed_at = self._detoured_until = 0
        for port in self.ports:
            self.start(port)

    def note(self, *words):
        self.trace.append((self.cluster.now, *words))
        if self._echo:
            print(f"{self.cluster.now / SECOND:12.6f}", *words)

    def digest(self):
        """Equal only for two runs that did the same things at the same times."""
        return hashlib.sha256(repr((self.trace, self.network.stats())).encode()).hexdigest()[:16]

    def run(self):
        pick = self.random
        weights = _USUAL | {name: weight for name, weight in _OPTIONAL.items() if pick.random() < 0.5}
        try:
            self.change_faults()
            self.dial()
            for name in pick.choices(list(weights), list(weights.values()), k=pick.randint(5, 50)):
                self.cluster.run_for(self._gap())
                getattr(self, name)()
            self.finish()
        finally:
            self.cluster.close()

    def _gap(self):
        kind, fraction = self.random.random(), self.random.random()
        if kind < 0.3:
            return 0
        return int(
            fraction * (6 * self.delay if kind < 0.8 else 40 * MILLISECOND if kind < 0.995 else SECOND)
        )

    def _duration(self):
        """Mostly a hiccup; sometimes around `peer_timeout`, or past the retries of a handshake."""
        longest = self.random.choices(
            (10 * self.delay, SECOND // 2, 13 * SECOND, 30 * SECOND), (9, 9, 2, 0.5)
        )
        duration = self.random.randint(1, longest[0])
        self._healed_at = max(self._healed_at, self.cluster.now + duration)
        return duration

    def was_cut_off(self, one, other, since, handshake):
        """Whether outages can explain a timeout. Loss of 30% may eat much of the time that they leave."""
        now, outages = self.cluster.now, self._outages + self._holds * handshake
        spans = (min(end, now) - max(start, since) for ports, start, end in outages if ports <= {one, other})
        return sum(span for span in spans if span > 0) > self.peer_timeout // 3

    # What the programs do.

    def _is_running(self, host):
        return self.cluster.now >= max(host.busy_until, host.stopped_until)

    def _choose(self, things):
        return self.random.choice(things) if things else None

    def _host(self):
        if host := self._choose([host for host in self.cluster.nodes.values() if self._is_running(host)]):
            host.wake()
        return host

    def _end(self, wanted=lambda end: True):
        hosts = filter(self._is_running, self.cluster.nodes.values())
        if end := self._choose([end for host in hosts for end in host.ends if wanted(end)]):
            end.host.wake()
        return end

    def _message(self, size):
        start = self.random.randrange(len(_NOISE) - size)
        return _NOISE[start : start + size]

    def dial(self):
        if (host := self._host()) and (
            port := self._choose(
                [to for to in self.ports if to != host.port and (to, host.port) not in self._nats]
            )
        ):
            Call(self, host, port, welcome=self.random.random() < 0.85)

    def withdraw(self):
        self.dial()
        self.cluster.run_for(self.random.randrange(6 * self.delay))
        if (host := self._host()) and host.calls:
            host.calls[-1].withdraw()

    def send(self):
        pick = self.random
        if not (end := self._end(lambda end: end.may_send)):
            return None if any(host.calls for host in self.cluster.nodes.values()) else self.dial()
        for _ in range(pick.choice((1, 1, 1, 2, 6))):
            longest = pick.choices((0, 16, 300, 1600, 9000, 70_000), (1, 6, 6, 6, 2, 0.1))[0]
            end.outbox.append(self._message(pick.randint(0, longest)))
        return end.run()

    def send_long(self):
        """Only a message that is over the window, and takes several steps, can be given up half-way."""
        if end := self._end(lambda end: end.may_send and not end.outbox):
            end.outbox.append(self._message(self.random.choice((66_000, 270_000, 270_000, 600_000))))
            if end.step_send() == "moved" and self.random.random() < 0.6:
                end.note("send_cancelled_half_way")
                if self.random.random() < 0.5:
                    end.isend(self._message(16))  # Its turn comes from a call, and not from another transfer.
                end.cancel_send()

    def isend(self):
        pick = self.random
        if end := self._end(lambda end: end.may_send and not end.outbox):
            for _ in range(pick.choice((1, 1, 3))):
                end.isend(self._message(pick.choices((0, 16, 9000, 70_000, 600_000), (1, 4, 3, 1, 0.5))[0]))

    def irecv(self):
        if end := self._end(lambda end: end.verdict is None):
            end.irecv(self.random.choice((None, None, 100, 600_000)))

    def cancel_transfer(self):
        # Older transfers are mostly stuck, and a new one is the likeliest to finish as it is cancelled.
        if self.random.random() < 0.5:
            self.random.choice((self.isend, self.irecv))()
        if end := self._end(lambda end: end.isends or end.irecvs):
            transfers = self.random.choice([queue for queue in (end.isends, end.irecvs) if queue])
            index = self.random.randrange(len(transfers))
            # A caller may take some of the steps before the progress thread gets to them.
            if self.random.random() < 0.5 and not transfers[index][0].done():
                with contextlib.suppress(bw.Error):
                    transfers[index][0].wait(timeout=0)
            end.cancel(transfers, index)

    def watch(self):
        if end := self._end():
            end.watch()

    def cancel_send(self):
        if end := self._end(lambda end: end.outbox):
            end.cancel_send()

    def pause_reader(self):
        if end := self._end():
            end.reading = not end.reading
            end.note("reading", end.reading)

    def pause_accept(self):
        if host := self._host():
            host.accepting = not host.accepting
            self.note(host.port, "accepting", host.accepting)

    def flush(self):
        if end := self._end():
            end.flush()

    def shutdown(self):
        if end := self._end(lambda end: not end.ended):
            end.shutdown()

    def close(self):
        if end := self._end():
            end.then = end.close

    def close_now(self):
        if end := self._end():
            end.close_now()

    def cross_closes(self):
        if end := self._end(lambda end: end.peer.connection and self._is_running(end.peer.host)):
            end.note("crossed_closes")
            end.close()
            self.cluster.run_for(self.random.randrange(self.delay))
            if end.peer.connection:
                end.peer.close()
                end.peer.host.wake()

    def abort(self):
        if end := self._end():
            end.abort()

    # What happens to them.

    def change_faults(self):
        pick = self.random
        faults = {name: most * pick.choice((0, 0, pick.random(), 1)) for name, most in _FAULTS.items()}
        self.note("network", "faults", faults)
        self.network.configure(**faults)

    def change_mtu(self):
        mtu = self.random.choice((576, 1100, 1280, 1472, self.mtu))
        self.note("network", "mtu", mtu)
        self.mtu_changed = True
        self.network.configure(mtu=mtu)

    def detour(self):
        """For a moment datagrams take a long way round, and so arrive among those of a later time."""
        moment = self.random.randint(1, 4 * self.delay)
        late = self.random.randint(1, self.random.choice((30, 30, 300, 300, 3000)) * MILLISECOND)
        self.note("network", "detour", moment / SECOND, late / SECOND)
        self.network.configure(delay=late / SECOND)
        self.cluster.after(moment, lambda: self.network.configure(delay=self.delay / SECOND))
        # Reordering can triple the delay.
        end = self.cluster.now + moment + 3 * late
        self._outages.append((set(), self.cluster.now, end))
        self._healed_at, self._detoured_until = max(self._healed_at, end), max(self._detoured_until, end)

    def rebind(self):
        """A NAT gives a client a new port. A connection must live through it, which a connect need not."""
        dialled = {(call.client.host.port, call.port) for call in self.calls}
        hosts = self.cluster.nodes.values()
        ways = [(host.port, to) for host in hosts for to in self.ports if not host.calls]
        if way := self._choose([way for way in ways if way in dialled and way[::-1] not in dialled]):
            self.note("network", "rebind", way)
            self._nats.add(way)
            self.network.rebind(*way, next(self._outside_ports))

    def partition(self):
        one, other = self.random.sample(self.ports, 2)
        self.cut([(one, other), (other, one)][: self.random.randint(1, 2)], self._duration())

    def cut(self, ways, duration):
        def change(by):
            self.note("network", "cut" if by > 0 else "mended", ways)
            for way in ways:
                self._cuts[way] += by
                self.network.set_cut(*way, self._cuts[way] > 0)

        change(1)
        self.cluster.after(duration, lambda: change(-1))
        self._outages.append((set(ways[0]), self.cluster.now, self.cluster.now + duration))

    def stop(self):
        if host := self._host():
            host.stopped_until = self.cluster.now + self._duration()
            self.note(host.port, "stopped", host.stopped_until / SECOND)
            self._outages.append(({host.port}, self.cluster.now, host.stopped_until))

    def hold_gil(self):
        """A connection must live through it."""
        if host := self._host():
            host.busy_until = self.cluster.now + min(self._duration(), 13 * SECOND)
            self._holds.append(({host.port}, self.cluster.now, host.busy_until))
            self.note(host.port, "holds_gil", host.busy_until / SECOND)

    def start(self, port):
        pick = self.random
        params = {"peer_timeout": self.peer_timeout / SECOND, "secret": self.secret}
        params["window"] = pick.choice((4096, 4096, 20_000, 100_000, 4 << 20))
        params["read_ahead"] = pick.choice((0, 300_000, AMPLE, AMPLE))
        params["qp_size"], params["tx_burst"] = pick.choice(((4, 2), (16, 5), (64, 50), (500, 50)))
        if pick.random() < 0.2:
            params["mtu"] = pick.choice((256, 700, 1300))
        self.note(port, "started", params)
        # Keys wear out as soon as the longest run of lost packets allows.
        Host(self, port, **params).runtime.local.epoch_bits = _EPOCH_BITS

    def exit(self):
        """`Endpoint.close`, with its wait spread over virtual time. Another process then takes the port."""
        if not (host := self._host()):
            return
        self.note(host.port, "exits")
        host.accepting = True
        host.program()
        for call in host.calls[:]:
            call.withdraw()
        for end in host.ends[:]:
            end.close()
        host.accepting = False
        host.runtime.begin_close()
        self._port_closed(host, [end for end in self._ends_of(host) if end.window is None])
        # A close that makes progress may take longer; then the process is killed.
        if self.cluster.run_until(lambda: not host.runtime.stats()["connections"], self.peer_timeout):
            host.audit()
            with contextlib.suppress(bw.BrokenPipe, bw.PeerLost):  # The peers judge what they were owed.
                host.runtime.close(0)
            host.leave()
            self._port_closed(host, [end for end in self._ends_of(host) if end.window is None])
            self.cluster.after(self._duration(), lambda: self.start(host.port))
        else:
            self.restart(host)

    def _ends_of(self, host):
        return [end for call in self.calls for end in (call.client, call.server) if end.host is host]

    def _port_closed(self, host, victims):
        for call in self.calls:
            call.met_no_listener |= call.port == host.port
        for end in victims:
            end.broken = True

    def restart(self, host=None):
        if not (host := host or self._choose(list(self.cluster.nodes.values()))):
            return
        self.note(host.port, "killed")
        host.audit()
        for end in host.ends:
            end.collect()
            end.stop_receiving()
        host.kill()
        for call in host.calls[:]:
            call.withdraw()
        for end in host.ends[:]:
            end.release(cleanly=False)
        victims = self._ends_of(host)
        self._port_closed(host, victims)
        waiting, killed_at = [end.peer for end in victims if end.peer.connection], self.cluster.now
        self.cluster.after(self.peer_timeout + _SLACK, lambda: self._check_noticed(waiting, killed_at))
        self.cluster.after(self._duration(), lambda: self.start(host.port))

    def _check_noticed(self, ends, killed_at):
        for end in ends:
            ran = max(end.host.stopped_until, self._detoured_until) <= killed_at and self._is_running(
                end.host
            )
            if end.connection and end.reading and ran:
                end.run()
                end.require(end.verdict, "a dead peer went unnoticed for peer_timeout")

    # The end.

    def _awaited(self):
        for host in self.cluster.nodes.values():
            for call in host.calls:
                return f"{call.client.name} still waits for its connect"
            for end in host.ends:
                if what := end.awaited():
                    return f"{end.name} still waits for {what}"
        return None

    def _settle(self, when):
        self.note("world", when)
        for host in self.cluster.nodes.values():
            host.wake()
        if not self.cluster.run_until(lambda: not self._awaited(), self.peer_timeout + _SLACK):
            raise Violation(f"{self._awaited()}, peer_timeout after {when}")

    def finish(self):
        """Heals everything but the MTU, and collects all that is owed."""
        cluster = self.cluster
        cluster.run_for(max(0, self._healed_at - cluster.now))
        self.network.configure(**dict.fromkeys(_FAULTS, 0))
        hosts = list(cluster.nodes.values())
        for host in hosts:
            host.accepting = True
        self._settle("the network healed")
        for host in hosts:
            for end in host.ends:
                end.reading = True
        self._settle("all readers resumed")

        def is_clean():
            for host in hosts:
                for end in host.ends[:]:
                    end.close()
                    host.wake()
            return not any(host.due != NEVER or host.leftovers() for host in hosts)

        if not cluster.run_until(is_clean, 3 * _HANDSHAKE):
            raise Violation(
                f"long after every close, state or timers remain: {[h.leftovers() for h in hosts]}"
            )
        for host in hosts:
            host.audit()
