"""Cases for the Python package. python.rs runs each class in a process of its own."""

import asyncio
import os
import pickle
import subprocess
import sys
import threading
import time
import unittest
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import corelane
import numpy as np
from cuda_tensor import CudaTensor
from pairs import LARGE, Pair


class OnlyDLPack:
    def __init__(self, array: Any) -> None:
        self.array = array

    def __dlpack__(self, **options: Any) -> object:
        return self.array.__dlpack__(**options)


class OldDLPack:
    def __init__(self, array: Any) -> None:
        self.array = array

    def __dlpack__(self) -> object:
        return self.array.__dlpack__()


class Messages(Pair):
    def test_messages_match_by_tag_and_mask(self) -> None:
        self.a.send(self.to_b, b"first", tag=0x11).wait()
        self.a.send(self.to_b, np.arange(3, dtype=np.uint8), tag=0x22).wait()
        second = self.b.recv(tag=0x20, mask=0xF0).wait()
        self.assertEqual((second.tag, second.data), (0x22, b"\0\1\2"))
        self.assertEqual(second.peer, self.b.peer(self.a.name))
        self.assertEqual(self.b.recv(second.peer).wait().data, b"first")
        self.assertEqual(self.to_b.transport, "shm")

    def test_a_message_that_does_not_fit_stays(self) -> None:
        data, into = np.arange(LARGE), np.zeros(LARGE, np.int64)
        sending = self.a.send(self.to_b, data)
        with ThreadPoolExecutor() as pool:
            sent = pool.submit(sending.wait)
            self.assertRaises(corelane.TruncatedError, self.b.recv(into=into[:5]).wait)
            self.assertEqual(self.b.recv(into=into).wait().nbytes, data.nbytes)
            sent.result()
        np.testing.assert_array_equal(into, data)

    def test_deadlines_and_losses_are_the_builtin_kinds_too(self) -> None:
        with self.assertRaises(TimeoutError) as caught:
            self.a.recv(timeout=0.01).wait()
        assert isinstance(caught.exception, corelane.TimedOutError)
        self.assertFalse(
            pickle.loads(pickle.dumps(caught.exception)).outcome_is_unknown
        )
        self.assertRaises(ValueError, self.a.recv, timeout=float("nan"))
        self.a.send(self.to_b, b"").wait()
        self.b.close()
        self.assertRaises(corelane.PeerLostError, self.a.recv(self.to_b).wait)
        self.assertRaises(corelane.ClosedError, self.b.recv)


class Memory(Pair):
    def test_every_kind_of_memory_is_written_in_place(self) -> None:
        source = self.a.register(bytes(range(64)))
        kinds: list[Callable[[Any], Any]] = [
            np.asarray,
            memoryview,
            OnlyDLPack,
            OldDLPack,
        ]
        for kind in kinds:
            whole = np.zeros((3, 2, 8), np.float32)
            with self.b.register(kind(whole[1])) as region:
                self.a.write(self.to_b, source, region.key).wait()
            self.assertEqual(whole.tobytes(), bytes(64) + bytes(range(64)) + bytes(64))

    def test_unfit_memory_is_refused(self) -> None:
        array = np.zeros((4, 4))
        for gappy in (array[:, 1], array.T, OnlyDLPack(array.T), OldDLPack(array[::2])):
            self.assertRaisesRegex(ValueError, "contiguous", self.a.register, gappy)
        self.assertRaisesRegex(TypeError, "DLPack", self.a.register, [1])
        array.flags.writeable = False
        key = self.b.alloc(array.nbytes).key
        for fixed in (array, OnlyDLPack(array)):
            region = self.a.register(fixed)
            self.assertEqual(region.key.rights, "r")
            self.assertRaisesRegex(
                ValueError, "read-only", self.a.register, fixed, rights="rw"
            )
            self.assertRaisesRegex(
                ValueError, "read-only", self.a.read, self.to_b, region, key
            )
            self.assertRaisesRegex(ValueError, "read-only", self.a.recv, into=fixed)

    def test_a_page_list_moves_as_one_operation(self) -> None:
        theirs = np.random.default_rng(1).integers(0, 256, (500, 512), np.uint8)
        order = np.random.default_rng(2).permutation(500)
        remote, local = self.b.register(theirs), self.a.alloc(theirs.nbytes)
        key = pickle.loads(pickle.dumps(remote.key))
        self.assertEqual({key}, {corelane.Key(bytes(remote.key))})
        pages = corelane.page_list(range(500), order, 512)
        self.a.read(self.to_b, local, key, pages, notify=(4, b"read")).wait()
        self.assertEqual(self.b.recv(tag=4).wait().data, b"read")
        view = np.frombuffer(memoryview(local), np.uint8).reshape(500, 512)
        for wrong in (pages[:, :2], pages.astype(float), [[0, 0, 1], [0]], [0, 0, 1]):
            self.assertRaisesRegex(
                ValueError, "shape|integers", self.a.read, self.to_b, local, key, wrong
            )
        kinds: list[Any] = [
            pages.tolist(),
            [tuple(row) for row in pages],
            pages.astype(">i4"),
            np.asfortranarray(pages),
            OnlyDLPack(pages),
        ]
        for kind in kinds:
            view[:] = 0
            self.a.read(self.to_b, local, key, kind).wait()
            np.testing.assert_array_equal(view, theirs[order])
        self.assertRaises(IndexError, self.a.read(self.to_b, local, key, -pages).wait)
        self.assertRaises(ValueError, corelane.page_list, [1 << 60], [0], 512)
        local.close()
        del local
        np.testing.assert_array_equal(view, theirs[order])

    def test_atomics_rights_and_dead_keys(self) -> None:
        with self.b.alloc(8, rights="a") as region:
            key = region.key
            self.assertEqual(self.a.fetch_add(self.to_b, key, 0, 5).wait(), 0)
            self.assertEqual(self.a.compare_swap(self.to_b, key, 0, 5, 9).wait(), 5)
            self.a.fetch_add(self.to_b, key, 0, -2)
            self.a.flush(self.to_b).wait()
            self.assertEqual(memoryview(region).cast("Q")[0], 7)
            reading = self.a.read(self.to_b, self.a.alloc(8), key)
            self.assertRaises(corelane.DeniedError, reading.wait)
        self.assertRaises(
            corelane.BadKeyError, self.a.fetch_add(self.to_b, key, 0, 1).wait
        )

    def test_memory_in_flight_is_kept_alive_and_then_let_go(self) -> None:
        array = np.full(LARGE, 7, np.uint8)
        alive = weakref.ref(array)
        self.a.send(self.to_b, OnlyDLPack(array))
        del array
        self.assertIsNotNone(alive())
        receiving, idle = self.b.recv(), self.a.recv()
        self.eventually(lambda: idle.done() or receiving.done())
        self.assertEqual(receiving.wait().data, b"\7" * LARGE)
        self.eventually(lambda: not idle.done() and alive() is None)

    def test_a_region_pins_its_memory_until_it_is_closed(self) -> None:
        data = bytearray(8)
        region, idle = self.a.register(data), self.a.recv()
        self.assertRaises(BufferError, data.extend, b"more")
        region.close()

        def can_grow() -> bool:
            try:
                idle.done()
                data.extend(b"more")
            except BufferError:
                return False
            return True

        self.eventually(can_grow)


class Gpu(Pair):
    def test_device_memory_moves_once_it_is_registered(self) -> None:
        contents = np.random.default_rng(1).bytes(LARGE)
        source, sink = CudaTensor(contents), CudaTensor(bytes(LARGE))
        self.assertRaisesRegex(ValueError, "registered", self.a.send, self.to_b, source)
        with self.a.register(sink) as local, self.b.register(source) as remote:
            self.a.read(self.to_b, local, remote.key).wait()
            self.assertEqual(sink.contents(), contents)
            sending, receiving = self.a.send(self.to_b, local), self.b.recv()
            self.eventually(lambda: sending.done() & receiving.done())
            self.assertEqual(receiving.wait().data, contents)


class Threads(Pair):
    def test_mpi_levels_choose_the_mode(self) -> None:
        modes = [self.attach(thread_mode=level).thread_mode for level in range(5)]
        self.assertEqual(modes, ["single", "single", "serialized", "multi", "multi"])

    def test_single_refuses_another_thread(self) -> None:
        lane = self.a.open_lane("single")
        with ThreadPoolExecutor() as pool:
            self.assertRaises(corelane.ThreadModeError, pool.submit(lane.recv).result)
        self.assertFalse(lane.recv().done())

    def test_single_refuses_a_thread_that_has_an_ended_threads_id(self) -> None:
        def on_a_new_thread(call: Callable[[], Any]) -> Any:
            with ThreadPoolExecutor() as pool:
                task, *outcome = pool.submit(
                    lambda: (threading.get_native_id(), threading.get_ident(), call())
                ).result()
            # Its id is free only once the kernel has let go of it.
            self.eventually(lambda: not os.path.exists(f"/proc/self/task/{task}"))
            return outcome

        owner, lane = on_a_new_thread(lambda: self.a.open_lane("single"))

        def is_refused() -> None:
            self.assertRaises(corelane.ThreadModeError, lane.recv)

        self.eventually(lambda: on_a_new_thread(is_refused)[0] == owner)

    def test_serialized_refuses_a_call_during_a_wait(self) -> None:
        lane = self.a.open_lane("serialized")
        peer, receiving = self.b.peer(lane.address), lane.recv()

        def is_refused() -> bool:
            try:
                lane.peer("anyone")
            except corelane.ThreadModeError:
                return True
            return False

        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(receiving.wait)
            self.eventually(is_refused)
            self.b.send(peer, b"enough").wait()
            self.assertEqual(waiting.result().data, b"enough")
        self.assertFalse(is_refused())

    def test_each_waiting_thread_gets_its_own_answers(self) -> None:
        def ask(tag: int) -> None:
            for turn in range(100):
                self.a.send(self.to_b, bytes([tag, turn]), tag=tag).wait()
                self.assertEqual(self.a.recv(tag=tag).wait().data, bytes([tag, turn]))

        with ThreadPoolExecutor(4) as pool:
            askers = pool.map(ask, range(4))
            for _ in range(400):
                message = self.b.recv().wait()
                self.b.send(message.peer, message.data, tag=message.tag).wait()
            list(askers)

    def test_closing_ends_the_waits_of_other_threads(self) -> None:
        with ThreadPoolExecutor() as pool:
            waits = [pool.submit(self.a.recv().wait) for _ in range(2)]
            self.eventually(lambda: all(wait.running() for wait in waits))
            self.a.close()
            for wait in waits:
                self.assertRaises(corelane.ClosedError, wait.result)


class Asyncio(Pair, unittest.IsolatedAsyncioTestCase):
    async def test_tasks_share_a_lane(self) -> None:
        async def echo() -> None:
            while True:
                message = await self.b.recv()
                await self.b.send(message.peer, message.data, tag=message.tag)

        async def ask(tag: int) -> None:
            for size in (1, LARGE, 100):
                await self.a.send(self.to_b, bytes([tag]) * size, tag=tag)
                self.assertEqual((await self.a.recv(tag=tag)).data, bytes([tag]) * size)

        echoes = [asyncio.create_task(echo()) for _ in range(8)]
        await asyncio.gather(*map(ask, range(8)))
        for task in echoes:
            task.cancel()

    async def test_an_idle_await_sleeps_until_its_deadline(self) -> None:
        began = time.thread_time()
        with self.assertRaises(corelane.TimedOutError):
            await self.a.recv(timeout=0.5)
        self.assertLess(time.thread_time() - began, 0.1)

    async def test_cancelling_a_task_cancels_its_receive(self) -> None:
        with self.assertRaises(asyncio.TimeoutError):
            await asyncio.wait_for(self.b.recv(), 0.01)
        await self.a.send(self.to_b, b"kept")
        self.assertEqual((await self.b.recv()).data, b"kept")

    async def test_a_waiting_thread_passes_on_what_a_task_awaits(self) -> None:
        thread = threading.Thread(target=self.b.recv(tag=1).wait)
        thread.start()
        for _ in range(20):
            receiving = asyncio.ensure_future(self.b.recv(tag=2))
            await asyncio.sleep(0.001)
            await self.a.send(self.to_b, b"", tag=2)
            await receiving
        await self.a.send(self.to_b, b"", tag=1)
        thread.join()

    async def test_closing_ends_an_await(self) -> None:
        asyncio.get_running_loop().call_later(0.01, self.a.close)
        with self.assertRaises(corelane.ClosedError):
            await self.a.recv()


class Engines(Pair):
    def test_wrong_choices_say_what_is_right(self) -> None:
        self.assertTrue(self.a.embedded)
        self.assertRaises(corelane.NoEngineError, corelane.attach, socket="absent")
        self.assertRaises(corelane.RefusedError, corelane.attach, self.a.name)
        self.assertRaisesRegex(
            ValueError, "serialized", self.attach, thread_mode="serial"
        )
        with self.assertRaisesRegex(corelane.ConfigError, "corelane keygen"):
            corelane.attach(settings={"network.listen": "0.0.0.0:0"})

    def test_a_message_sent_just_before_exit_arrives_over_tcp(self) -> None:
        settings = {"select.transports": "tcp", "select.require_rdma": False}
        server = self.attach(settings={**settings, "network.listen": "127.0.0.1:0"})
        script = (
            f"import corelane; client = corelane.attach(settings={settings});"
            f"client.send(client.peer({server.address!r}), b'bye').wait()"
        )
        with subprocess.Popen([sys.executable, "-c", script]) as child:
            message = server.recv().wait()
        self.assertEqual((message.data, message.peer.transport), (b"bye", "tcp"))
        self.assertEqual(child.returncode, 0)

    def test_a_forked_child_is_refused_and_attaches_anew(self) -> None:
        address = self.b.address
        if (child := os.fork()) == 0:
            try:
                self.assertRaises(corelane.ForkedError, self.a.recv)
                self.a.close()
                self.b.close()
                with corelane.attach() as client:
                    client.send(client.peer(address), b"child").wait()
            finally:
                os._exit(0)
        self.assertEqual(self.b.recv().wait().data, b"child")
        os.waitpid(child, 0)


if __name__ == "__main__":
    unittest.main()
