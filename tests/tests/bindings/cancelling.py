"""Cancelled tasks and waits lose no message, and write nothing late. The first argument is the path."""

import asyncio
import sys
import unittest
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

import corelane
import numpy as np
from pairs import LARGE, Pair

Work = Callable[[], Coroutine[Any, Any, Any]]


async def cancel(task: "asyncio.Future[Any]") -> None:
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def awaiting(what: Awaitable[Any]) -> Any:
    return await what


class Memory(Pair, unittest.IsolatedAsyncioTestCase):
    async def test_nothing_is_written_once_a_cancelled_task_has_ended(self) -> None:
        size, parts = 16 * LARGE, 8
        source, local = self.b.alloc(size), self.a.alloc(size)
        np.frombuffer(memoryview(source), np.uint8)[:] = 7
        marks = np.frombuffer(memoryview(local), np.uint8)[::4096]
        await self.a.read(self.to_b, local, source.key)

        def reads() -> list[corelane.Operation[None]]:
            pages = corelane.page_list(range(parts), range(parts), size // parts)
            return [self.a.read(self.to_b, local, source.key, [it]) for it in pages]

        async def alone() -> None:
            await self.a.read(self.to_b, local, source.key)

        async def gathered() -> None:
            # The first child ends at once, and with it the gather.
            await asyncio.gather(asyncio.sleep(60), *reads())

        async def timed() -> None:
            await asyncio.wait_for(self.a.read(self.to_b, local, source.key), 60)

        async def nested() -> None:
            await asyncio.gather(*[asyncio.wait_for(read, 60) for read in reads()])

        async def grouped() -> None:
            async with asyncio.TaskGroup() as group:
                for read in reads():
                    group.create_task(read)

        works: list[Work] = [alone, gathered, timed, nested, grouped]
        for work in works if hasattr(asyncio, "TaskGroup") else works[:-1]:
            for turns in (1, 4):
                task = asyncio.create_task(work())
                for _ in range(turns):
                    await asyncio.sleep(0)
                task.cancel()
                with suppress(asyncio.CancelledError):
                    await task
                marks[:] = 0
                # A flush ends after whatever is still in flight.
                await self.a.flush(self.to_b)
                self.assertFalse(marks.any(), (work.__name__, turns))


if __name__ == "__main__":
    Pair.path = sys.argv.pop(1)
    unittest.main(failfast=True)
