"""`burstwire.aio` behind blocking calls, so that the conformance suite can drive it.

Each call is a task of one event loop on another thread. Ctrl-C cancels the task, as `asyncio.run` does.
"""

import asyncio
import functools
import inspect
import sys
import threading
import weakref

from burstwire import Transfer, aio

_WRAPPED = (aio.Connection, aio.Endpoint, aio.Listener, aio.Selector)


def _tick(loop):
    """With no GIL, what the loop has made and the test has dropped is freed only when the loop next runs."""
    loop.call_later(0.05, _tick, loop)


class Face:
    def __init__(self, new_loop):
        self._new_loop = new_loop
        self._proxies = weakref.WeakValueDictionary()
        self._loop, self._lock = None, threading.Lock()

    def export(self):
        return [
            functools.partial(self.call, it) for it in (aio.Endpoint, aio.Selector, aio.connect, aio.listen)
        ]

    def call(self, function, /, *args, **kwargs):
        __tracebackhide__ = True
        with self._lock:
            if self._loop is None:
                self._loop = self._new_loop()
                if "t" in sys.abiflags:
                    self._loop.call_soon(_tick, self._loop)
                threading.Thread(target=self._loop.run_forever, daemon=True).start()
        args = [arg._target if isinstance(arg, Proxy) else arg for arg in args]
        finished, call = threading.Event(), {}

        async def run():
            try:
                value = function(*args, **kwargs)
                is_call = inspect.isawaitable(value) and not isinstance(value, Transfer)
                call["value"] = await value if is_call else value
            except BaseException as error:
                call["error"] = error
            finally:
                finished.set()

        def start():
            call["task"] = self._loop.create_task(run())

        self._loop.call_soon_threadsafe(start)
        try:
            # A signal that lands on another thread does not end a wait on a lock.
            while not finished.wait(0.05):
                pass
        except KeyboardInterrupt as interrupt:
            self._loop.call_soon_threadsafe(lambda: call["task"].cancel())
            finished.wait()
            assert isinstance(call.get("error"), asyncio.CancelledError)
            vars(interrupt).update(vars(call["error"]))
            raise
        if "error" in call:
            raise call.pop("error")
        return self._wrap(call.pop("value"))

    def _wrap(self, value):
        if isinstance(value, list):
            return [self._wrap(item) for item in value]
        if isinstance(value, _WRAPPED):
            return self._proxies.setdefault(id(value), Proxy(self, value))
        return value


class Proxy:
    def __init__(self, face, target):
        self._face, self._target = face, target

    def __getattr__(self, name):
        value = getattr(self._target, name)
        return functools.partial(self._face.call, value) if inspect.ismethod(value) else value

    def __enter__(self):
        return self._face.call(self._target.__aenter__)

    def __exit__(self, *exception):
        return self._face.call(self._target.__aexit__, *exception)

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self._face.call(self._target.__anext__)
        except StopAsyncIteration:
            raise StopIteration from None


Endpoint, Selector, connect, listen = Face(asyncio.new_event_loop).export()
