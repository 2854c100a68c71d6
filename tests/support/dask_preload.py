"""Lets a worker's last heartbeat finish before the worker closes its comms.

Dask does not wait for it, and logs a traceback if one is under way at that moment, on `tcp://` too.
"""

import asyncio


async def dask_teardown(worker):
    worker.periodic_callbacks["heartbeat"].stop()
    # One that has begun may not have reached its comm yet, so this looks for the coroutine itself.
    await asyncio.gather(*filter(_is_heartbeat, asyncio.all_tasks()))


def _is_heartbeat(task):
    awaited = getattr(task.get_coro(), "cr_await", None)
    return getattr(awaited, "__qualname__", "") == "Worker.heartbeat"
