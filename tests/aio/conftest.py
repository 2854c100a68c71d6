import asyncio
import inspect

import pytest
import uvloop

from tests.support import peer

LOOPS = {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}


@pytest.fixture(params=LOOPS.values(), ids=LOOPS.keys())
def new_loop(request):
    return request.param


@pytest.fixture(params=["shm", "udp"])
def transport(request):
    return request.param


@pytest.fixture
def far(shared_peer):
    process = shared_peer.get(peer.PATIENCE)
    yield process
    process.run(peer.forget)


def pytest_generate_tests(metafunc):
    if inspect.iscoroutinefunction(metafunc.function) and "new_loop" not in metafunc.fixturenames:
        raise TypeError(f"{metafunc.function.__name__} is a coroutine, so it needs the `new_loop` fixture")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs a coroutine test on a new loop, and fails it if any callback or task raised unseen."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    unseen = []
    with asyncio.Runner(loop_factory=pyfuncitem.funcargs["new_loop"]) as runner:
        runner.get_loop().set_exception_handler(lambda loop, context: unseen.append(context))
        runner.run(pyfuncitem.obj(**arguments))
    assert not unseen
    return True
