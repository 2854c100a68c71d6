"""Programs in which gevent has turned threads into greenlets."""

import pytest

from tests.support import life

PATCH = "from gevent import monkey; monkey.patch_all()"
EARLIER = "import burstwire as bw; early = bw.listen('127.0.0.1:0'); bw.connect(early.address)"

PROGRAM = """
import os, time, burstwire as bw

def held():
    # The folder's links count the threads. A listing can skip live ones while another ends.
    return len(os.listdir("/proc/self/fd")) + os.stat("/proc/self/task").st_nlink

def talk(listener):
    with bw.connect(listener.address.replace("127.0.0.1", "localhost"), private_data=b"new") as client:
        server = next(each for each in listener if each.private_data == b"new")
        client.send(b"hello")
        assert server.recv() == b"hello"
    server.close()

with globals().get("early") or bw.listen("localhost:0") as listener, bw.connect(listener.address):
    talk(listener)
    before = held()
    for _ in range(10):
        talk(listener)
    while held() > before:
        time.sleep(0.01)
    try:
        bw.connect(listener.address + "/7", wait=True, timeout=0.1)
    except bw.Timeout:
        print("done")
"""


@pytest.mark.parametrize("earlier", ["", EARLIER], ids=["patched first", "patched last"])
def test_listening_connecting_and_closing_work(tmp_path, earlier):
    source = "\n".join([earlier, PATCH, PROGRAM])
    assert life.run(tmp_path, source, options=["-W", "ignore"]) == (0, "done\n", "")


def test_other_greenlets_run_during_each_wait_of_the_life_cycle(tmp_path):
    """Each wait is ended by another greenlet, so a wait that kept the thread would never end."""
    source = f"""
        {PATCH}
        import socket, gevent, burstwire as bw

        def hold(request):
            if request.private_data:
                gate.acquire()

        def waits(call, *args, **options):
            greenlet = gevent.spawn(call, *args, **options)
            gevent.sleep(0.01)
            assert not greenlet.ready(), greenlet.get()
            return greenlet

        gate = monkey.get_original("_thread", "allocate_lock")()
        gate.acquire()
        listener = bw.listen("127.0.0.1:0", on_request=hold, read_ahead=0)
        endpoint = bw.Endpoint(window=65536)

        accepting = waits(listener.accept)
        connecting = waits(endpoint.connect, listener.address, private_data=b"held")
        gate.release()
        client, server = connecting.get(), accepting.get()

        retrying = waits(bw.connect, listener.address + "/7", wait=True)
        with bw.listen(listener.address + "/7", read_ahead=0):
            retrying.get().close()

        socket.getaddrinfo = lambda *args, real=socket.getaddrinfo, **options: (
            gate.acquire() and real(*args, **options)
        )
        resolving = waits(bw.listen, "localhost:0")
        gate.release()
        resolving.get().close()

        client.isend(bytes(4_000_000))
        closing = waits(endpoint.close)
        print(len(server.recv()), closing.get())
    """
    assert life.run(tmp_path, source) == (0, "4000000 None\n", "")
