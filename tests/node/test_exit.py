"""The end of a process: a normal one delivers, and a crash delivers and is then told apart."""

import itertools

import pytest

import burstwire as bw
from tests.support import life
from tests.support.peer import PATIENCE

#: `report` leaves more than one exchange's worth undelivered, and its connection open.
PRELUDE = """
import atexit, multiprocessing, sys, threading, time

def dial():
    import burstwire as bw
    return bw.connect(sys.argv[1], transport=sys.argv[2], window=65536)

def report():
    global conn
    conn = dial()
    conn.isend(bytes(4_000_000))

def child(target):
    if __name__ == "__main__":
        process = multiprocessing.get_context(sys.argv[3]).Process(target=target)
        process.start()
        process.join()

def after_main(function):
    threading.Thread(target=lambda: (threading.main_thread().join(), function())).start()
"""

START_METHODS = ["fork", "forkserver", "spawn"]


def outcome(folder, source, *args, transport="udp", **options):
    """The sizes of what the script sent, how its stream ended, and what it wrote to standard error."""
    with bw.listen("127.0.0.1:0", transport=transport) as listener:
        argv = listener.address, transport, *args
        typed = options.pop("typed", "")
        with life.program(folder, PRELUDE + source, *argv, **options) as process:
            process.stdin.write(typed)
            process.stdin.close()
            conn, sizes = listener.accept(timeout=PATIENCE), []
            with pytest.raises((bw.Closed, bw.PeerLost)) as ending:  # noqa: PT012
                while True:
                    sizes.append(len(conn.recv(timeout=PATIENCE)))
            conn.abort()
            return sizes, ending.type, process.stderr.read()


DELIVERED = [4_000_000], bw.Closed, ""


@pytest.mark.parametrize(
    "source",
    [
        "atexit.register(report)",
        "atexit.register(report); import burstwire",
        "atexit.register(lambda: conn.isend(bytes(4_000_000))); conn = dial()",
        "import weakref; weakref.finalize(sys, lambda: conn.isend(bytes(4_000_000))); conn = dial()",
        "after_main(report)",
        "report(); sys.exit(3)",
    ],
    ids=["imported in a hook", "opened in a hook", "earlier hook", "finalizer", "thread", "sys.exit"],
)
def test_a_normal_exit_delivers_whoever_sends_last(tmp_path, source):
    assert outcome(tmp_path, source) == DELIVERED


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("body", ["after_main(report)", "report(); sys.exit(3)"], ids=["thread", "sys.exit"])
def test_a_child_of_multiprocessing_delivers(tmp_path, method, body):
    assert outcome(tmp_path, f"def work(): {body}\nchild(work)", method) == DELIVERED


def test_the_exit_hooks_of_a_spawned_child_can_send(tmp_path):
    source = "def work(): c = dial(); atexit.register(c.isend, bytes(4_000_000))\nchild(work)"
    assert outcome(tmp_path, source, "spawn") == DELIVERED


def test_the_last_moment_comes_in_time_when_a_sleeping_daemon_thread_has_asked_for_it(tmp_path):
    source = """
import sys, threading, time
from burstwire._node import at_exit

def ask():
    at_exit.call_last(lambda clean: print(clean, sys.is_finalizing()))
    asked.set()
    time.sleep(1000)

asked = threading.Event()
threading.Thread(target=ask, daemon=True).start()
asked.wait()
"""
    assert life.run(tmp_path, source) == (0, "True False\n", "")


def test_an_exit_waits_for_a_close_that_a_daemon_thread_has_begun(tmp_path):
    source = """
import burstwire as bw
endpoint = bw.Endpoint(transport="udp", window=65536)
endpoint.connect(sys.argv[1]).isend(bytes(40_000_000))
threading.Thread(target=endpoint.close, daemon=True).start()
while not endpoint.closed:
    time.sleep(0.001)
"""
    assert outcome(tmp_path, source) == ([40_000_000], bw.Closed, "")


@pytest.mark.parametrize(
    "source",
    [
        "with dial() as conn: conn.isend(bytes(4_000_000)); sys.exit()",
        "with endpoint() as e: e.connect(sys.argv[1]).isend(bytes(4_000_000)); sys.exit(0)",
        "async def main():\n async with aio.connect(sys.argv[1]) as c: c.isend(bytes(4_000_000)); sys.exit()",
        "async def main():\n async with endpoint(aio) as e:\n"
        "  (await e.connect(sys.argv[1])).isend(bytes(4_000_000)); sys.exit()",
    ],
    ids=["connection", "endpoint", "asyncio connection", "asyncio endpoint"],
)
def test_a_successful_exit_from_within_with_delivers(tmp_path, source):
    imports = "import asyncio, burstwire\nfrom burstwire import aio\n"
    imports += "endpoint = lambda face=burstwire: face.Endpoint(window=65536)\n"
    assert outcome(tmp_path, f"{imports}{source}\nasyncio.run(main())") == DELIVERED


def test_a_failing_exit_from_within_with_aborts(tmp_path):
    assert outcome(tmp_path, "with dial(): sys.exit(3)") == ([], bw.PeerLost, "")


@pytest.mark.parametrize("held", ["conn", "endpoint"])
def test_a_daemon_thread_that_the_exit_ends_within_with_aborts_nothing(tmp_path, held):
    source = f"""
import burstwire as bw
endpoint = bw.Endpoint(transport="udp", window=4096)
conn, inside = endpoint.connect(sys.argv[1]), threading.Event()

def wait():
    with {held}:
        inside.set()
        conn.recv()

threading.Thread(target=wait, daemon=True).start()
inside.wait()
conn.isend(bytes(4_000_000))
"""
    assert outcome(tmp_path, source) == DELIVERED


@pytest.mark.parametrize(
    ("call", "keyword"),
    [
        ("send_object", "yield"),
        *itertools.product(["send_many", "send_parts", "send_frames"], ["yield", "return"]),
    ],
)
def test_a_daemon_thread_that_is_pickling_or_iterating_at_the_exit_ends_quietly(tmp_path, call, keyword):
    """With `yield` the thread is in the iterator's `__next__`, and with `return` still in `__iter__`."""
    source = f"""
class Slow:
    def __reduce__(self):
        inside.set()
        while True:
            time.sleep(0.0001)

    def __iter__(self):
        {keyword} self.__reduce__()

class Lingering:
    def __del__(self, sleep=time.sleep):
        sleep(0.05)

report()
inside, sys.lingering = threading.Event(), Lingering()
threading.Thread(target=conn.{call}, args=[Slow()], daemon=True).start()
inside.wait()
"""
    assert outcome(tmp_path, source) == DELIVERED


CRASH = "def work():\n    conn = dial(); conn.isend(bytes(4_000_000)); raise {}\n"


@pytest.mark.parametrize(("transport", "error"), [("udp", "KeyError"), ("shm", "KeyboardInterrupt")])
def test_a_script_that_crashes_delivers_and_is_then_lost(tmp_path, transport, error):
    sizes, ending, errors = outcome(tmp_path, CRASH.format(error) + "work()", transport=transport)
    assert (sizes, ending) == ([4_000_000], bw.PeerLost)
    assert errors.count("Traceback") == 1
    assert errors.endswith(f"{error}\n")


@pytest.mark.parametrize("method", START_METHODS)
def test_a_child_that_crashes_delivers_and_is_then_lost(tmp_path, method):
    sizes, ending, errors = outcome(tmp_path, CRASH.format("KeyError") + "child(work)", method)
    assert (sizes, ending) == ([4_000_000], bw.PeerLost)
    assert errors.count("Traceback") == 1


def test_an_exception_that_a_prompt_or_a_test_runner_has_survived_is_no_crash(tmp_path):
    assert outcome(tmp_path, "report()", options=["-i"], typed="1 / 0\n")[:2] == DELIVERED[:2]
    source = "import code; report(); code.InteractiveInterpreter().runsource('1 / 0'); assert sys.last_value"
    sizes, ending, errors = outcome(tmp_path, source)
    assert (sizes, ending) == DELIVERED[:2]
    assert errors.endswith("division by zero\n")


def test_a_destructor_that_runs_after_the_close_is_told_so(tmp_path):
    source = """
        import os, burstwire as bw

        class Late:
            def __del__(self, write=os.write, error=bw.Error):
                for call in self.calls:
                    try:
                        call()
                    except error as raised:
                        write(1, f"{raised}\\n".encode())

        listener, late = bw.listen("127.0.0.1:0"), Late()
        late.calls = bw.connect(listener.address).recv, listener.accept, bw.Endpoint
    """
    status, output, errors = life.run(tmp_path, source)
    assert (status, errors) == (0, "")
    assert [line.split()[-1] for line in output.splitlines()] == ["closed", "closed", "down"]


def test_a_daemon_thread_that_is_freeing_a_buffer_at_the_exit_ends_quietly(tmp_path):
    """With no GIL it hands its turn to the polling thread, for which a late destructor must not wait."""
    source = """
        import os, sys, threading, time, burstwire as bw

        class Slow(bytearray):
            def __del__(self):
                freeing.set()
                closed.wait()
                spinning.set()
                while True:
                    pass

        class Late:
            def __del__(self, write=os.write):
                write(1, b"%d" % self.transfer.done())

        def free():
            global transfer
            transfer = conn.irecv_into(Slow(1))
            transfer.cancel()

        def poll():
            while True:
                transfer.done()

        freeing, closed, spinning = (threading.Event() for _ in range(3))
        with bw.Endpoint("127.0.0.1:0") as endpoint, endpoint.listen() as listener:
            conn = endpoint.connect(listener.address)
            threading.Thread(target=free, daemon=True).start()
            freeing.wait()
        threading.Thread(target=poll, daemon=True).start()
        closed.set()
        spinning.wait()
        time.sleep(0.1)
        sys.late = Late()
        sys.late.transfer = transfer
    """
    assert life.run(tmp_path, source) == (0, "1", "")


def test_an_event_loop_in_a_daemon_thread_ends_quietly(tmp_path):
    source = """
        import asyncio, threading, time
        from burstwire import aio

        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)

        async def main():
            listener = await aio.listen("127.0.0.1:0")
            client, server = await aio.connect(listener.address), await listener.accept()
            tasks = [asyncio.create_task(each) for each in (client.recv(), server.recv(), listener.accept())]
            asyncio.get_running_loop().call_soon(waiting.set)
            await asyncio.wait(tasks)

        waiting = threading.Event()
        threading.Thread(target=asyncio.run, args=[main()], daemon=True).start()
        waiting.wait()
        # It is dropped after the endpoints have closed, and gives the loop time to complain.
        import atexit; atexit.register(id, Slow())
    """
    assert life.run(tmp_path, source) == (0, "", "")


def test_an_event_loop_that_the_exit_stops_holds_no_lock_that_the_exit_needs(tmp_path):
    source = """
        import asyncio, threading, time
        from burstwire import aio
        from burstwire._node.runtime import Runtime

        async def main():
            endpoint = aio.Endpoint()
            runtime, choose = endpoint._sync._runtime, endpoint._sync._runtime.local.choice

            def outlast_the_main_thread():
                checked.set()
                while not runtime.closed:
                    time.sleep(0.001)
                return choose()

            runtime.local.choice = outlast_the_main_thread
            await {}

        def close_late(runtime, close=Runtime.close):
            time.sleep(0.1)
            close(runtime)

        checked, Runtime.close = threading.Event(), close_late
        threading.Thread(target=asyncio.run, args=[main()], daemon=True).start()
        checked.wait()
    """
    for call in "endpoint.listen()", "endpoint.connect(endpoint.address)":
        assert life.run(tmp_path, source.format(call)) == (0, "", "")


def test_a_subinterpreter_is_refused_and_the_main_one_still_works(tmp_path):
    source = """
        import _testcapi
        _testcapi.run_in_subinterp("try: import burstwire\\nexcept ImportError as e: print(e, flush=True)")
        import burstwire as bw
        listener = bw.listen("127.0.0.1:0")
        bw.connect(listener.address).send(b"works")
        print(listener.accept().recv())
    """
    pytest.importorskip("_testcapi")
    status, output, errors = life.run(tmp_path, source)
    assert (status, errors) == (0, "")
    assert "does not work in a subinterpreter" in output
    assert output.endswith("b'works'\n")
