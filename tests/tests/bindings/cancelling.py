"""Cancelled tasks and waits lose no message, and write nothing late. The first argument is the path."""

import asyncio
import random
import signal
import sys
import threading
import time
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


class Messages(Pair, unittest.IsolatedAsyncioTestCase):
    def deliver(self, *messages: tuple[int, bytes]) -> None:
        """Has b's posted receives take the messages, while the event loop stands still."""
        last = self.b.recv(tag=99)
        for tag, data in (*messages, (99, b"")):
            sending = self.a.send(self.to_b, data, tag=tag)
            while not sending.done():
                last.done()
            sending.wait()
        last.wait()

    async def test_a_timeout_that_meets_an_arrival_leaves_the_message(self) -> None:
        for size in (0, 100, LARGE):
            data = random.Random(size).randbytes(size)
            for into in (None, bytearray(LARGE), self.b.alloc(LARGE)):
                with self.subTest(size=size, into=type(into)):
                    receiving = self.b.recv(tag=1, into=into)
                    task = asyncio.ensure_future(awaiting(receiving))
                    await asyncio.sleep(0)
                    self.deliver((1, data), (1, b"later"))
                    await cancel(task)
                    self.assertRaises(corelane.CancelledError, receiving.wait)
                    if into is not None:
                        memoryview(into)[:] = bytes(LARGE)
                    message = await self.b.recv(timeout=10)
                    self.assertTrue(message.data == data)
                    self.assertEqual((await self.b.recv(message.peer)).data, b"later")

    async def test_wait_for_leaves_the_message_of_a_task_that_never_ran(self) -> None:
        receiving = self.b.recv(tag=1)
        self.deliver((1, b"kept"))
        with suppress(asyncio.TimeoutError):
            self.assertEqual((await asyncio.wait_for(receiving, 0)).data, b"kept")
            return
        self.assertEqual((await self.b.recv(timeout=10)).data, b"kept")

    async def test_a_receive_given_to_a_task_that_never_ran_swallows_nothing(
        self,
    ) -> None:
        async def work() -> None:
            await asyncio.gather(awaiting(self.b.recv(tag=1)))

        task = asyncio.create_task(work())
        await asyncio.sleep(0)
        await cancel(task)
        self.deliver((1, b"kept"))
        self.assertEqual((await self.b.recv(timeout=10)).data, b"kept")

    async def test_messages_keep_their_order_however_their_receives_are_cancelled(
        self,
    ) -> None:
        for seed in range(8):
            shuffled = random.Random(seed).sample(range(5), 5)
            tasks = [asyncio.create_task(self.b.recv(tag=tag)) for tag in shuffled]
            await asyncio.sleep(0)
            self.deliver(*((tag, bytes(tag * 5000)) for tag in range(5)))
            # Some of the next receives are posted already.
            waiting = [self.b.recv(timeout=10) for _ in range(seed % 4)]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            waiting += [self.b.recv(timeout=10) for _ in range(5 - len(waiting))]
            self.assertEqual([(await it).tag for it in waiting], list(range(5)))

    async def test_a_cancelled_gather_leaves_the_messages_that_it_had(self) -> None:
        into = bytearray(8)

        async def work() -> list[bytes]:
            try:
                await asyncio.gather(
                    self.b.recv(tag=2),
                    self.b.recv(tag=1, into=into),
                    self.b.recv(tag=3),
                )
            except asyncio.CancelledError:
                into[:] = bytes(8)
            return [(await self.b.recv(timeout=10)).data for _ in range(3)]

        task = asyncio.create_task(work())
        await asyncio.sleep(0)
        self.deliver((1, b"one"), (2, b"two"), (4, b"four"))
        for _ in range(5):
            await asyncio.sleep(0)
        task.cancel()
        self.assertEqual(await task, [b"one", b"two", b"four"])

    async def test_a_message_that_can_be_read_elsewhere_is_not_repeated(self) -> None:
        own, receiving = asyncio.create_task(self.b.recv(tag=1)), self.b.recv(tag=2)
        self.deliver((1, b"own"), (2, b"gathered"))
        cancelled = asyncio.gather(own, asyncio.sleep(60))
        await asyncio.gather(receiving)
        receiving.cancel()
        cancelled.cancel()
        with suppress(asyncio.CancelledError):
            await cancelled
        self.assertEqual(own.result().data, b"own")
        self.assertFalse(self.b.recv().done())

    async def test_the_last_message_of_a_departed_peer_is_kept(self) -> None:
        task = asyncio.create_task(self.b.recv(tag=1))
        self.deliver((1, b"first"))
        peer = self.b.peer(self.a.address)
        self.a.close()
        self.assertRaises(corelane.Error, self.b.recv(peer, tag=2, timeout=0.2).wait)
        await cancel(task)
        self.assertEqual((await self.b.recv(timeout=10)).data, b"first")

    async def test_a_stream_survives_a_receiver_that_keeps_giving_up(self) -> None:
        sizes = random.Random(1).choices((1, 20_000, LARGE), (6, 2, 1), k=60)

        def send() -> None:
            for tag, size in enumerate(sizes):
                self.a.send(self.to_b, bytes([tag]) * size, tag=tag).wait()

        sender = asyncio.create_task(asyncio.to_thread(send))
        chance = random.Random(2)
        for tag, size in enumerate(sizes):
            patience = 0.0001
            while True:
                receiving = asyncio.create_task(self.b.recv())
                await asyncio.sleep(chance.uniform(0, patience))
                if not receiving.cancel():
                    break
                await asyncio.wait([receiving])
                patience *= 2
                self.assertLess(patience, 60, f"message {tag} is lost")
            self.assertEqual(receiving.result().tag, tag)
            self.assertTrue(receiving.result().data == bytes([tag]) * size)
        await sender

    def test_cancel_leaves_a_message_unless_it_was_reported(self) -> None:
        unseen, seen = self.b.recv(tag=1), self.b.recv(tag=2)
        self.deliver((1, b"unseen"), (2, b"seen"))
        self.assertTrue(seen.done())
        for receiving in (unseen, seen, unseen):
            receiving.cancel()
        self.assertEqual(seen.wait().data, b"seen")
        self.assertEqual(self.b.recv(timeout=10).wait().data, b"unseen")
        self.assertFalse(self.b.recv().done())

    def test_an_interrupted_wait_leaves_the_message(self) -> None:
        def interrupt(*_: object) -> None:
            self.deliver((1, b"kept"))
            raise KeyboardInterrupt

        receiving = self.b.recv(tag=1)
        signal.signal(signal.SIGALRM, interrupt)
        threading.Timer(0.05, signal.raise_signal, [signal.SIGALRM]).start()
        self.assertRaises(KeyboardInterrupt, receiving.wait)
        self.assertEqual(self.b.recv(timeout=10).wait().data, b"kept")

    def test_a_wait_that_times_out_swallows_nothing(self) -> None:
        kept = self.b.recv(tag=2)
        self.assertRaises(corelane.TimedOutError, kept.wait, timeout=0)
        for _ in range(3):
            with suppress(TimeoutError):
                self.b.recv(tag=1).wait(timeout=0.001)
        self.deliver((1, b"one"), (2, b"two"))
        self.assertEqual(kept.wait(timeout=10).data, b"two")
        self.assertEqual(self.b.recv().wait(timeout=10).data, b"one")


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

    def test_nothing_is_written_once_a_region_is_closed(self) -> None:
        source = self.b.register(np.ones(16 * LARGE, np.uint8))
        to_a = self.b.peer(self.a.address)
        for receives in (False, True):
            memory = np.zeros(16 * LARGE, np.uint8)
            region = self.a.register(memory)
            work: corelane.Operation[Any] = (
                self.a.recv(into=region)
                if receives
                else self.a.read(self.to_b, region, source.key)
            )
            closing = threading.Thread(target=region.close)
            closing.start()
            closing.join()
            memory[:] = 0
            sending = self.b.send(to_a, source, timeout=0.5)
            while not work.done():
                sending.done()
                time.sleep(0.001)
            sending.cancel()
            self.assertFalse(memory.any(), receives)


if __name__ == "__main__":
    Pair.path = sys.argv.pop(1)
    unittest.main(failfast=True)
