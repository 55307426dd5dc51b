"""Starts and cancels asyncio tasks."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager


async def cancel_tasks[T](*tasks: asyncio.Task[T]) -> None:
    """Cancel `tasks`, wait for them to finish, and discard their results and exceptions."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@asynccontextmanager
async def run_in_background[T](*coroutines: Coroutine[object, object, T]) -> AsyncIterator[list[asyncio.Task[T]]]:
    """Run `coroutines` as tasks, yield the tasks, and cancel them on exit.

    Unlike `asyncio.TaskGroup`, this does not wrap the block's exception in an `ExceptionGroup`, and a task that fails
    does not cancel the block.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        yield tasks
    finally:
        await cancel_tasks(*tasks)
