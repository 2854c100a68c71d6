"""One thread that echoes for many clients: `python examples/echo_server.py`.

It starts its own client processes, and each checks every reply.
"""

import contextlib
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import burstwire as bw

PROCESSES, CONNECTIONS, ROUNDS = 3, 50, 20


def serve(listener, keep_going):
    """Echo until `keep_going()` is false, and return how many messages that was."""
    echoed = 0
    with bw.Selector() as selector:
        selector.register(listener)
        while keep_going():
            for ready in selector.select(timeout=0.1):
                if ready is listener:
                    selector.register(listener.accept())
                    continue
                try:
                    messages = ready.recv_many(64)
                    # A client that does not read its replies must not hold up the others for long.
                    ready.send_many(messages, timeout=1)
                    echoed += len(messages)
                except bw.Error as error:
                    selector.unregister(ready)
                    hang_up(ready, error)
    return echoed


def hang_up(connection, error):
    if isinstance(error, bw.Closed):
        with contextlib.suppress(bw.Error):
            connection.close(timeout=1)  # it may have shut down only its sending, and still be reading
    else:
        print(f"dropped {connection.peer}: {error}", file=sys.stderr)
    connection.abort()


def run_clients(address):
    """Open many connections, and return how many replies came back right."""
    right = 0
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(bw.connect(address)) for _ in range(CONNECTIONS)]
        for number in range(ROUNDS):
            requests = [os.urandom(100 * number) for _ in connections]
            for connection, request in zip(connections, requests, strict=True):
                connection.send(request)
            for connection, request in zip(connections, requests, strict=True):
                right += connection.recv() == request
    return right


def main():
    with bw.listen("127.0.0.1:0") as listener, ProcessPoolExecutor(PROCESSES, get_context("spawn")) as pool:
        clients = [pool.submit(run_clients, listener.address) for _ in range(PROCESSES)]
        echoed = serve(listener, lambda: not all(client.done() for client in clients))
        right = sum(client.result() for client in clients)
    if not right == echoed == PROCESSES * CONNECTIONS * ROUNDS:
        sys.exit(f"echoed {echoed} messages, and {right} came back right")
    print(f"Echoed {echoed} messages for {PROCESSES * CONNECTIONS} clients, and every reply was right.")


if __name__ == "__main__":
    main()
