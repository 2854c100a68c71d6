"""The programs that run on the nodes, and what the promises let each of their calls return."""

import contextlib
import select
from collections import Counter, deque

import burstwire as bw
from burstwire import _core
from tests.simulation.cluster import Node, Violation

#: The most that a message costs of the window beyond its length, for each 64 KiB begun.
_CHARGE = 24
_PART = 64 << 10
#: How far a message over the window may run ahead of the reader, at the least.
_RUN_AHEAD = 8 * _PART
#: A `read_ahead` that no seed can use up.
AMPLE = 1 << 30


def _charged(size):
    return size + _CHARGE * (size // _PART + 1)


class End:
    """One end of a connection. It exists from the dial on, whether or not it ever gets a `Connection`."""

    def __init__(self, call, name):
        self.call, self.name = call, name
        self.host = self.peer = self.connection = self.window = None
        self.reading = True
        #: Messages that the program has yet to send, and the send that it is blocked in.
        self.outbox, self._send = deque(), None
        #: The transfers that are under way, oldest first, each with its message or its buffer.
        self.isends, self.irecvs = deque(), deque()
        #: If this is set, the program receives only while the connection's descriptor is readable.
        self.poll = None
        #: Called once the outbox is empty.
        self.then = None
        #: Messages whose send has returned and that the peer has not read.
        self.unread = deque()
        self.sizes = []
        #: So many messages are in the peer's library, says `flush` or `close`.
        self.confirmed = 0
        self.ended = self.closed = False
        #: It was aborted or killed, so the peer may lose messages, and must find out.
        self.broken = False
        #: The exception class that ended the receiving, and whether any call has raised `PeerLost`.
        self.verdict, self.lost = None, False
        self._cannot_send = self._withdrew = False

    def note(self, *words):
        self.call.world.note(self.name, *words)

    def require(self, holds, complaint):
        if not holds:
            raise Violation(f"{self.name}: {complaint}")

    def attach(self, host, connection):
        self.require(self.host is None or self.host is host, "two listeners accepted one connect")
        self.require(self.window is None, "one connect was accepted twice")
        self.host, self.connection, self.window = host, connection, connection.limits.window
        host.ends.append(self)
        self.note("connected")

    def run(self):
        self.collect()
        self._collect_irecvs()
        if self.outbox:
            self._feed()
        if self.reading and self.verdict is None:
            self._read()
        if self.then and not self.outbox:
            then, self.then = self.then, None
            then()

    @property
    def may_send(self):
        return not (self.ended or self.then or self._cannot_send)

    def _feed(self):
        while self.outbox and self.step_send() != "blocked":
            pass

    def step_send(self):
        message = self.outbox[0]
        self._send = self._send or _core.SimNetwork.begin_send(self.connection, message)
        try:
            progress = self._send.step()
        except (bw.PeerLost, bw.BrokenPipe) as error:
            self._judge(error)
            self._cannot_send, self._send = True, None
            self.outbox.clear()
            return "blocked"
        if progress == "done":
            self._collect_isends()
            self.require(not self.isends, "a send overtook a transfer")
            self._send = None
            self._sent(self.outbox.popleft())
            self.collect()
        return progress

    def _sent(self, message):
        self.note("sent", len(message))
        self.unread.append(message)
        self.sizes.append(len(message))

    def isend(self, message):
        self.note("isend", len(message))
        self.isends.append((self.connection.isend(message), message))

    def irecv(self, size):
        """Into a buffer of that size, or with None into a new `bytes`."""
        self.note("irecv", size)
        buffer = None if size is None else bytearray(size)
        self.irecvs.append(
            (self.connection.irecv() if size is None else self.connection.irecv_into(buffer), buffer)
        )

    def watch(self):
        self.note("watch")
        self.poll = select.poll()
        self.poll.register(self.connection, select.POLLIN)

    def cancel(self, transfers, index):
        """One of `isends` or `irecvs`. If it is too late, the transfer must have happened or go on to."""
        transfer, buffer = transfers[index]
        if not transfer.cancel():
            return self.note("cancel_too_late")
        del transfers[index]
        if transfers is self.isends:
            self.note("isend_cancelled", len(buffer))
            self._withdrew |= len(buffer) > max(self.window, _PART)
        else:
            self.note("irecv_cancelled")
            if buffer is not None:
                buffer.clear()  # A BufferError if the library still holds a view.
        return None

    def collect(self):
        """Takes note of the transfers that have ended in this end's sending direction, at both ends."""
        self._collect_isends()
        self.peer._collect_irecvs()
        if self.unread and self.connection:
            self._check_window()

    def _collect_isends(self):
        while self.isends and self.isends[0][0].done():
            transfer, message = self.isends.popleft()
            try:
                transfer.wait(timeout=0)
            except (bw.PeerLost, bw.BrokenPipe) as error:
                self._judge(error)
                self._cannot_send = True
            else:
                self._sent(message)

    def _collect_irecvs(self):
        while self.irecvs and self.irecvs[0][0].done():
            transfer, buffer = self.irecvs.popleft()
            with contextlib.suppress(bw.BufferTooSmall):
                self._receive(transfer.wait, buffer)

    def _check_window(self):
        held, longest = sum(map(len, self.unread)), max(map(len, self.unread))
        allowed = self.window * 9 // 8
        # The promise's "one message" more: a receive that timed out has put the oldest one's parts aside.
        allowed += len(self.unread[0]) // 65536 * 65536
        if longest > self.window or self._withdrew:
            allowed += longest + max(self.window, _RUN_AHEAD)
            # Reading ahead also takes the short messages that stand before the long one.
            if self.peer.host and self.peer.host.runtime.limits.read_ahead:
                allowed += self.window * 9 // 8 + max(self.window, _RUN_AHEAD)
        self.require(held <= allowed, f"{held} unread bytes overran a window of {self.window}")

    def cancel_send(self):
        """As when `send` times out: the message must never arrive."""
        if self._send:
            self._send.cancel()
            self._send = None
            self._withdrew |= len(self.outbox[0]) > max(self.window, _PART)
            self.note("send_cancelled", len(self.outbox.popleft()))

    def _read(self):
        while self.verdict is None and (self.poll is None or self.poll.poll(0)):
            try:
                self._receive(self.connection.recv)
            except bw.Timeout:
                return self.require(self.poll is None, "the descriptor is readable, but a receive would wait")
        return None

    def _receive(self, call, buffer=None):
        peer = self.peer
        try:
            result = call(timeout=0)
        except bw.Closed:
            peer._collect_isends()
            self.note("end_of_stream")
            self.require(peer.ended, "the stream ended, but the peer did not end it")
            early = len(peer.unread) + len(peer.isends)
            self.require(not early, f"the stream ended {early} messages early")
            self.verdict = bw.Closed
            return
        except bw.PeerLost as error:
            self._judge(error)
            missing = peer.confirmed - (len(peer.sizes) - len(peer.unread))
            self.require(missing <= 0, f"{missing} messages were confirmed, but cannot be read")
            self.verdict = bw.PeerLost
            return
        message = result if buffer is None else buffer[:result]
        self.note("received", len(message))
        peer._collect_isends()
        self.require(peer.unread, f"a message of {len(message)} bytes came that no send had completed")
        expected = peer.unread.popleft()
        self.require(
            message == expected, f"{len(message)} bytes came that are not the next {len(expected)} sent"
        )

    def _judge(self, error):
        self.note(type(error).__name__, str(error))
        self.require(self.connection.peer in str(error), f"the error does not name the peer: {error}")
        if isinstance(error, bw.BrokenPipe):
            self.require(self.peer.closed, f"the peer has not closed, yet: {error}")
        elif isinstance(error, bw.PeerLost):
            self.require(self.peer.broken or self.call.was_cut_off(), f"failed without a cause: {error}")
            self.lost = True

    def _confirm(self, call):
        """Runs `flush` or `close`. All but the bytes that it calls unconfirmed must be readable."""
        self._collect_isends()
        sizes = self.sizes + [len(message) for _, message in self.isends]
        try:
            call(timeout=0)
        except (bw.Timeout, bw.PeerLost, bw.BrokenPipe) as error:
            self._judge(error)
            count, left = len(sizes), error.unconfirmed
            while count and sizes[count - 1] <= left:
                count, left = count - 1, left - sizes[count - 1]
            self.require(left == 0, f"the unconfirmed bytes are not those of the last messages: {error}")
            self.confirmed = max(self.confirmed, count)
            return False
        self.require(not self.isends, "success was reported with a transfer under way")
        self.confirmed = len(self.sizes)
        return True

    def flush(self):
        self.note("flush", self._confirm(self.connection.flush))

    def shutdown(self):
        self.note("shutdown")
        self.connection.shutdown()
        self.ended, self._send = True, None
        self.outbox.clear()

    def close_now(self):
        self.note("close_now")
        self.stop_receiving()
        self.broken = not self._confirm(self.connection.close)
        self.release()

    def close(self):
        """Dropping the last reference closes in the background."""
        self.note("close")
        self.release()

    def abort(self):
        self.note("abort")
        self.stop_receiving()
        self._collect_isends()
        self.connection.abort()
        self.broken = True
        self.release(cleanly=False)

    def stop_receiving(self):
        self._collect_irecvs()
        while self.irecvs:
            self.require(self.irecvs.pop()[0].cancel(), "a receive that is not done could not be cancelled")

    def release(self, cleanly=True):
        self.stop_receiving()
        # Transfers outlive a clean close, so from here on the peer has a right to their messages.
        while self.isends:
            transfer, message = self.isends.popleft()
            if transfer.done() and transfer.cancel():
                continue
            self._sent(message)
        self.ended, self.closed = self.ended or cleanly, self.closed or cleanly
        self.connection = self._send = self.then = self.poll = None
        self.outbox.clear()
        self.host.ends.remove(self)

    def awaited(self):
        """What this end still has a right to, on a network that works."""
        peer = self.peer
        if self.reading and self.verdict is None:
            if peer.broken or peer.lost:
                return "word that the peer is gone"
            if peer.unread or peer.ended:
                return f"{len(peer.unread)} messages" if peer.unread else "the end of the stream"
        if self.irecvs and (peer.unread or peer.broken):
            return "the end of a receiving transfer"
        if self.isends or self.outbox:
            size = len(self.isends[0][1] if self.isends else self.outbox[0])
            unread = sum(_charged(len(message)) for message in self.unread)
            if unread + _charged(size) <= self.window or peer.reading or peer.closed or peer.broken:
                return f"room for a message of {size} bytes"
            reads_ahead = peer.window and peer.host.runtime.limits.read_ahead == AMPLE
            if reads_ahead and size > self.window >= unread and not (self.unread and self._withdrew):
                return f"the peer to read {size} bytes ahead"
        if peer.window is None and not (peer.broken or self.call.was_cut_off()):
            return "the peer's accept"
        return None


class Call:
    """One `connect`."""

    def __init__(self, world, host, port, welcome):
        self.world, self.port, self.welcome = world, port, welcome
        self.started, number = world.cluster.now, len(world.calls)
        self.client, self.server = End(self, f"client{number}"), End(self, f"server{number}")
        self.client.peer, self.server.peer, self.client.host = self.server, self.client, host
        self.request = b"%d" % number
        #: How often each life of the listener has seen the request.
        self.asked = Counter()
        #: Whether the listener's port has been closed at any time since the dial.
        self.met_no_listener = port not in world.cluster.nodes
        self.client.note("dial", host.port, port)
        self.attempt = host.dial(port, self.request)
        world.calls.append(self)
        host.calls.append(self)

    def was_cut_off(self, handshake=False):
        return self.world.was_cut_off(self.client.host.port, self.port, self.started, handshake)

    def collect(self):
        client, result = self.client, self.attempt.result
        self._forget_attempt()
        if isinstance(result, bw.Connection):
            lives = [host for host in self.asked if host.reply(self) == result.private_data]
            client.require(self.welcome and lives, "connected without the listener's consent or its reply")
            self.server.host = self.server.host or lives[0]
            self.server.broken |= lives[0].runtime.closed
            return client.attach(client.host, result)
        client.note(type(result).__name__, str(result))
        client.broken = True
        if isinstance(result, bw.Rejected):
            client.require(not self.welcome, f"was welcome, yet: {result}")
        else:
            excused = isinstance(result, bw.Unreachable) and (
                self.met_no_listener or self.was_cut_off(handshake=True)
            )
            client.require(excused, f"the connect failed without a cause: {result!r}")

    def withdraw(self):
        self.client.note("withdraw")
        self.attempt.withdraw()
        self.client.broken = True
        self._forget_attempt()

    def _forget_attempt(self):
        self.attempt.result = self.attempt = None
        self.client.host.calls.remove(self)


class Host(Node):
    """Listens, accepts, and sends and reads on all its connections."""

    def __init__(self, world, port, **params):
        super().__init__(world.cluster, port, **params)
        self.world, self.calls, self.ends = world, [], []
        self.accepting, self._born = True, world.cluster.now
        self.listener = self.listen(self._on_request)
        self._asked_again = None

    def _on_request(self, request):
        call = self.world.calls[int(request.private_data)]
        call.server.note("on_request")
        call.asked[self] += 1
        client = call.client.host
        # A client that does not run can stretch its retries past any memory of the listener's.
        if call.asked[self] > 1 and max(client.stopped_until, client.busy_until) <= call.started:
            self._asked_again = call  # The library would swallow an exception from here.
        if not call.welcome:
            raise bw.Rejected("not welcome")
        return self.reply(call)

    def reply(self, call):
        return b"%s from the life that began at %d" % (call.request, self._born)

    def program(self):
        if self._asked_again:
            self._asked_again.server.require(False, "on_request ran twice for one connect")
        for call in [call for call in self.calls if call.attempt.result is not None]:
            call.collect()
        while self.accepting and self.listener._backlog._ready:
            connection = self.listener.accept(timeout=0)
            call = self.world.calls[int(connection.private_data)]
            call.server.require(call.welcome, "a rejected request was accepted")
            call.server.attach(self, connection)
            del connection
        for end in self.ends[:]:
            end.run()

    def audit(self):
        """Corruption is caught by the checksum, so nothing that a correct peer sends counts as bad."""
        stats = self.runtime.stats()
        self.world.totals.update(stats)
        for name in ("malformed", "bad_handshakes", "auth_failures"):
            if stats[name]:
                raise Violation(f"{self.address} counts {stats[name]} {name} from a correct peer")
        if stats["mtu_lowered"] and not self.world.mtu_changed:
            raise Violation(f"{self.address} lowered its MTU, though the path's never changed")

    def leftovers(self):
        stats, sessions = self.runtime.stats(), self.runtime.manager.population
        counts = {name: stats[name] for name in ("connections", "peers", "read_ahead_bytes")}
        counts |= {state.name: count for state, count in sessions.items()}
        return {name: count for name, count in counts.items() if count}
