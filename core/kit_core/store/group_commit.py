"""Group commit: callers that arrive while a transaction is under way share the next one.

Nobody waits for a batch to fill, each caller is answered only after its commit, and one bad item fails alone.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context

from kit_core.store.db import Connection, Database

MAX_BATCH_SIZE = 256
# Enough iterations of the event loop to send the last batch's responses, and to read what has arrived meanwhile.
_YIELD_COUNT = 4


class GroupCommit[Item, Result]:
    def __init__(self, db: Database, write: Callable[[Connection, Sequence[Item]], Awaitable[Sequence[Result]]]):
        self._db, self._write = db, write
        self._pending: deque[tuple[Item, asyncio.Future[Result]]] = deque()
        self._writer: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._pending)

    def submit_item(self, item: Item) -> asyncio.Future[Result]:
        """Return a future for the result of `item`. It is written even if the caller stops waiting."""
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._pending.append((item, future))
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_all(), context=Context())
        return future

    async def wait_until_drained(self) -> None:
        if self._writer:
            await self._writer

    async def _write_all(self) -> None:
        while self._pending:
            await self._commit_batch([self._pending.popleft() for _ in range(min(len(self._pending), MAX_BATCH_SIZE))])
            for _ in range(_YIELD_COUNT):  # or a single late item would get its own transaction
                await asyncio.sleep(0)

    async def _commit_batch(self, batch: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        is_connected = False
        try:
            async with self._db.begin() as conn:
                is_connected = True
                results = await self._write(conn, [item for item, _ in batch])
        except Exception as error:
            if len(batch) > 1 and is_connected:
                await self._commit_batch(batch[: len(batch) // 2])
                await self._commit_batch(batch[len(batch) // 2 :])
                return
            for _, future in batch:
                if not future.done():
                    future.set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)
