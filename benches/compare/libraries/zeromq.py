"""pyzmq."""

import os

import zmq

from benches.compare.libraries.channel import Channel


class Zmq(Channel):
    """PAIR sockets, over ipc on one host. Unpinned, as its I/O threads need the other core.

    The sender does not copy large messages.
    """

    def __init__(self, end):
        self.context = zmq.Context()
        # Small messages go fastest with no high-water mark, and large ones with the default.
        sockets = small, large = self.context.socket(zmq.PAIR), self.context.socket(zmq.PAIR)
        small.hwm = 0
        if end.address is None:
            for number, each in enumerate(sockets):
                each.bind(f"ipc://@bench-{os.getpid()}-{number}" if end.same_host else f"tcp://{end.host}:*")
            end.announce(" ".join(each.last_endpoint.decode() for each in sockets))
        else:
            for each, endpoint in zip(sockets, end.address.split(), strict=True):
                each.connect(endpoint)
        # The compiled method, without the Python frame that `zmq.Socket.send` adds.
        self.send, self.send_large = (zmq.backend.Socket.send.__get__(each) for each in sockets)
        self.recv, self.recv_large, self.recv_into = small.recv, large.recv, large.recv_into
        self.small = small

    def pour_large(self, messages):
        send = self.send_large
        for message in messages:
            send(message, 0, False)

    def close(self):
        self.context.destroy(linger=5000)


class Frames(Zmq):
    """`recv(copy=False)`, which hands over the memory that the library allocated."""

    def __init__(self, end):
        super().__init__(end)
        recv = self.recv_large
        self.recv_large = lambda: recv(0, False).buffer


class Polled(Zmq):
    """Never sleeps. It spins on `EVENTS`, which costs less than the exception of a failed `recv`.

    It yields between two looks, or the I/O thread that brings the message might wait for the core.
    """

    def __init__(self, end, pin=False):
        if pin:
            end.pin()  # The I/O thread inherits the core.
        super().__init__(end)
        recv, get, pause = self.recv, self.small.get, os.sched_yield
        events, readable = int(zmq.EVENTS), int(zmq.POLLIN)

        def polling_recv():
            while not get(events) & readable:
                pause()
            return recv()

        self.recv = polling_recv
