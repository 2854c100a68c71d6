"""asyncio's TCP, for opening many connections. It uses protocols, which cost less than streams."""

import asyncio
import resource
import socket
import struct

from benches.compare.libraries.channel import Corrupt
from benches.compare.libraries.sockets import Tcp


class Collector(asyncio.Protocol):
    """Calls `done` with itself once `size` bytes have come."""

    def __init__(self, size, done):
        self.size, self.done, self.data = size, done, b""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.data += data
        if len(self.data) >= self.size:
            self.done(self)


class AsyncioTcp(Tcp):
    def __init__(self, end):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        if most < end.connections + 100:
            raise RuntimeError(f"{end.connections} sockets need more than {most} descriptors: see ulimit -Hn")
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        super().__init__(end)
        self.loop, self.kept, self.close = asyncio.new_event_loop(), [], self._close
        if end.address is None:
            serving = self.loop.create_server(
                lambda: Collector(self.size, self._echo), end.host, 0, backlog=4096
            )
            self.server = self.loop.run_until_complete(serving)
            self.tell(self.server.sockets[0].getsockname()[1].to_bytes(8))
        else:
            self.target = self.socket.getpeername()[0], int.from_bytes(self.hear())

    async def _open(self, message):
        reply = self.loop.create_future()
        transport, _ = await self.loop.create_connection(
            lambda: Collector(len(message), reply.set_result), *self.target
        )
        transport.write(message)
        if (await reply).data != message:
            raise Corrupt
        self.kept.append(transport)

    def open_many(self, shares):
        async def work(messages):
            for message in messages:
                await self._open(message)

        self.loop.run_until_complete(asyncio.gather(*(self.loop.create_task(work(each)) for each in shares)))

    def _echo(self, protocol):
        protocol.transport.write(protocol.data)
        self.kept.append(protocol.transport)
        self.left -= 1
        if not self.left:
            self.loop.stop()

    def serve_many(self, count, size):
        self.left, self.size = count, size
        self.loop.run_forever()

    def _close(self):
        # A reset leaves no port in time-wait, which would slow the next round.
        for transport in self.kept:
            with transport.get_extra_info("socket").dup() as sock:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            transport.abort()
        self.loop.run_until_complete(asyncio.sleep(0))
        self.loop.close()
        self.socket.close()
