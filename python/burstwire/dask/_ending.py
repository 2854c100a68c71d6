"""The end of a process that has left its client or cluster open."""

import asyncio
import atexit
import functools
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

import distributed.client
import distributed.deploy.spec

from burstwire import _core

P = ParamSpec("P")
T = TypeVar("T")

# Keeps the tasks that wait on these from being collected, which would be logged.
_never: list["asyncio.Future[None]"] = []


def let_dask_close_first() -> None:
    """Exit handlers run last to first, and Dask's need their comms. Running them twice is harmless."""
    for module, name in [
        (distributed.deploy.spec, "close_clusters"),
        (distributed.client, "_close_global_client"),
    ]:
        if handler := getattr(module, name, None):
            atexit.register(handler)


def quiet_at_exit(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """At exit, a call ends its thread. Dask's loop would log that, so the task stands still instead."""

    @functools.wraps(function)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return await function(*args, **kwargs)
        except SystemExit:
            if _core.is_exiting():
                _never.append(asyncio.get_running_loop().create_future())
                await _never[-1]
            raise

    return call
