"""burstwire, with default settings unless the contestant's name says otherwise."""

from concurrent.futures import ThreadPoolExecutor
from time import perf_counter_ns

import burstwire as bw
from benches.compare.libraries.channel import Channel, Corrupt


class Burstwire(Channel):
    def __init__(self, end, **params):
        self.endpoint = bw.Endpoint(f"{end.host}:0", **params)
        self.address, self.connections, self.kept = end.address, end.connections, []
        if end.address is None:
            self.listener = self.endpoint.listen()
            end.announce(self.listener.address)
        self.expected = params.get("transport") or ("shm" if end.same_host else "udp")
        self.conn = self.another()
        self.send, self.recv, self.recv_into = self.conn.send, self.conn.recv, self.conn.recv_into
        self.recv_large, self.close = self.conn.recv, self.endpoint.close

    def another(self):
        conn = self.endpoint.connect(self.address) if self.address else self.listener.accept()
        if conn.transport != self.expected:
            raise RuntimeError(f"burstwire chose {conn.transport}, not {self.expected}: {conn.stats()}")
        return conn

    def pour_batches(self, batch, count):
        send_many = self.conn.send_many
        for _ in range(count // len(batch)):
            send_many(batch)

    def sip_batches(self, batch, count):
        recv_many, twice, length, done = self.conn.recv_many, batch * 2, len(batch), 0
        while done < count:
            received = recv_many(length)
            start = done % length
            if received != twice[start : start + len(received)]:
                raise Corrupt
            done += len(received)

    def when_selected(self, items):
        """Yields each item once a selector has reported the next message."""
        with bw.Selector() as selector:
            selector.register(self.conn)
            for item in items:
                selector.select()
                yield item

    def open_many(self, shares):
        """One thread for each share, which opens one connection for each of its messages."""

        def work(messages):
            for message in messages:
                conn = self.another()
                conn.send(message)
                if conn.recv() != message:
                    raise Corrupt
                self.kept.append(conn)

        with ThreadPoolExecutor(len(shares)) as pool:
            list(pool.map(work, shares))

    def serve_many(self, count, size):
        with bw.Selector() as selector:
            selector.register(self.listener)
            while count:
                for ready in selector.select():
                    if ready is self.listener:
                        self.kept.append(conn := ready.accept())
                        selector.register(conn)
                    else:
                        ready.send(ready.recv())
                        count -= 1

    def watch(self, crowded):
        """Set up the selector. A crowd is the connections already open, and more if those are too few."""
        while crowded and len(self.kept) < self.connections:
            self.kept.append(self.another())
        self.selector = bw.Selector()
        for conn in [self.conn, *self.kept]:
            self.selector.register(conn)

    def ping_selecting(self, messages, stamp):
        send, select, clock = self.send, self.selector.select, perf_counter_ns
        for message in messages:
            send(message)
            (ready,) = select()
            if ready.recv() != message:
                raise Corrupt
            stamp(clock())

    def pong_selecting(self, count):
        select = self.selector.select
        for _ in range(count):
            (ready,) = select()
            ready.send(ready.recv())
