"""Out of threads or descriptors, a call raises a `bw.Error` and holds nothing."""

import asyncio
import contextlib
import ctypes
import gc
import itertools
import subprocess

import burstwire as bw
from burstwire import aio
from burstwire._node import pool
from burstwire._waiting import wait_for
from tests.support import life, needs
from tests.support.peer import PATIENCE

#: Limits on threads do not bind root, so `pthread_create` is made to fail instead.
SCARCE_THREADS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>

int threads_left = -1;

int pthread_create(void *thread, void *attributes, void *body, void *argument) {
    int (*real)(void *, void *, void *, void *) = dlsym(RTLD_NEXT, "pthread_create");
    if (threads_left == 0) return EAGAIN;
    if (threads_left > 0) threads_left--;
    return real(thread, attributes, body, argument);
}
"""


@contextlib.contextmanager
def threads(count):
    left = ctypes.c_int.in_dll(ctypes.CDLL(None), "threads_left")
    left.value = count
    try:
        yield
    finally:
        left.value = -1


def ration(only, call):
    """Gives `call` one more each time, until it succeeds. Returns the number of failures."""
    before = life.held()
    for count in itertools.count():
        try:
            with only(count):
                call()
            return count
        except bw.Error as error:
            # The error and its frames are still alive.
            life.wait_until_held(before)
            message = str(error)
        assert "Too many open files" in message or "temporarily unavailable" in message


def open_with(only, address):
    gc.disable()
    pool._LINGER = 0
    named, loop = address.replace("127.0.0.1", "localhost"), asyncio.new_event_loop()
    calls = [
        lambda: bw.Endpoint().close(),
        lambda: bw.listen("127.0.0.1:0").close(),
        lambda: bw.listen("localhost:0").close(),
        lambda: bw.connect(address).close(),
        lambda: bw.connect(named).close(),
        lambda: loop.run_until_complete(aio.listen("localhost:0")),
        lambda: loop.run_until_complete(aio.connect(named)).abort(),
    ]
    loop.run_until_complete(make_reactor())
    before = life.held()
    for call in calls:
        assert ration(only, call) >= 3
        life.wait_until_held(before)


async def make_reactor():
    aio._reactor.current()


def test_each_descriptor_of_an_endpoint_is_refused_in_turn(spawn):
    with bw.listen("127.0.0.1:0") as listener:
        spawn().run(open_with, life.descriptors, listener.address)


def test_each_thread_is_refused_in_turn(spawn, tmp_path):
    needs.require_tool("cc")
    library = tmp_path / "scarce.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=SCARCE_THREADS, text=True, check=True
    )
    with bw.listen("127.0.0.1:0") as listener:
        spawn(env={"LD_PRELOAD": str(library)}).run(open_with, threads, listener.address)


def ask_for_descriptors():
    with bw.Endpoint() as endpoint, endpoint.listen() as listener, bw.Selector() as selector:
        client, loop = endpoint.connect(listener.address), asyncio.new_event_loop()
        assert wait_for(listener._backlog.flag, PATIENCE)
        for call in listener.fileno, client.fileno, selector.fileno:
            assert ration(life.descriptors, call) >= 1
        accept = aio.Listener(listener).accept
        assert ration(life.descriptors, lambda: loop.run_until_complete(accept(timeout=0))) >= 1


def test_fileno_and_an_event_loop_can_try_again(spawn):
    spawn().run(ask_for_descriptors)


def test_an_endpoint_opens_and_works_or_raises_with_any_amount_of_memory(tmp_path):
    source = """
        import os, resource, sys
        import burstwire as bw

        for spare in range(0, 64 << 20, 1 << 20):
            if not os.fork():
                used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (used + spare, -1))
                try:
                    bw.connect(sys.argv[1], transport="shm").abort()
                except (bw.Error, MemoryError):
                    os._exit(1)
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    """
    with bw.listen("127.0.0.1:0") as listener:
        status, output, errors = life.run(tmp_path, source, listener.address)
    assert (status, errors) == (0, "")
    assert (output.split()[:24], output.split()[-1], set(output.split())) == (["1"] * 24, "0", {"0", "1"})
