"""pyzmq."""

import os

import zmq

from benches.compare.libraries.channel import EDGE, Channel, Corrupt


class Zmq(Channel):
    """PAIR sockets, over ipc on one host. Unpinned, as its I/O threads need the other core.

    Large messages are not copied on either side: the reader uses the library's frame, not its own buffer.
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
        self.recv, self.recv_large = small.recv, large.recv

    def pour_large(self, messages):
        send = self.send_large
        for message in messages:
            send(message, 0, False)

    def drain(self, edges, buffer):
        recv, size = self.recv_large, len(buffer)
        for head, tail in edges:
            view = recv(0, False).buffer
            if len(view) != size or view[:EDGE] != head or view[-EDGE:] != tail:
                raise Corrupt
        return view

    def close(self):
        self.context.destroy(linger=5000)
