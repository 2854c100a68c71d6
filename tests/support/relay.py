"""A UDP relay on loopback between a client and a listener, which records datagrams and can change them."""

import select
import socket
import threading


class Relay:
    """`tamper(datagram, is_to_listener)` returns what to pass on in its place."""

    def __init__(self, listener_address, tamper=lambda datagram, is_to_listener: [datagram]):
        host, port = listener_address.rsplit(":", 1)
        self.tamper, self.seen = tamper, []
        self.listener, self.client = (host, int(port)), None
        self.socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.socket.bind(("127.0.0.1", 0))
        self.address = "{}:{}".format(*self.socket.getsockname())
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def inject(self, datagram, is_to_listener):
        self.socket.sendto(datagram, self.listener if is_to_listener else self.client)

    def _run(self):
        while not self._stop.is_set():
            if select.select([self.socket], [], [], 0.02)[0]:
                datagram, source = self.socket.recvfrom(65536)
                if is_to_listener := source != self.listener:
                    self.client = source
                self.seen.append((datagram, is_to_listener))
                for passed in self.tamper(datagram, is_to_listener):
                    self.inject(passed, is_to_listener)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()
        self.socket.close()
