"""An asyncio service with a task for each client, and twenty clients in another process that check it."""

import asyncio
import contextlib
import hashlib
import sys

from burstwire import BrokenPipe, PeerLost, aio

CLIENTS, REQUESTS = 20, 200


async def answer(conn: aio.Connection) -> None:
    # One client's failure must not reach the TaskGroup, which would cancel all the others.
    with contextlib.suppress(PeerLost, BrokenPipe):
        async with conn:
            async for request in conn:  # Ends when the client closes.
                await conn.send(hashlib.sha256(request).digest())


async def serve(listener: aio.Listener) -> None:
    async with asyncio.TaskGroup() as handlers:
        async for conn in listener:  # Ends when the listener closes.
            handlers.create_task(answer(conn))


async def ask(address: str, client: int) -> None:
    async with aio.connect(address) as conn:
        for number in range(REQUESTS):
            request = f"request {number} of client {client}".encode()
            await conn.send(request)
            if await conn.recv(timeout=30) != hashlib.sha256(request).digest():
                raise RuntimeError(f"wrong answer to {request!r}")


async def clients(address: str) -> None:
    await asyncio.gather(*(ask(address, client) for client in range(CLIENTS)))
    print(f"{CLIENTS} clients got {CLIENTS * REQUESTS} correct answers")


async def main() -> int:
    async with aio.listen("127.0.0.1:0") as listener:
        serving = asyncio.create_task(serve(listener))
        process = await asyncio.create_subprocess_exec(sys.executable, __file__, listener.address)
        status = await process.wait()
    await serving
    return status


if __name__ == "__main__":
    sys.exit(asyncio.run(clients(sys.argv[1]) if sys.argv[1:] else main()))
