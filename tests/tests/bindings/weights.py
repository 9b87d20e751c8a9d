"""corelane.tensors. The first argument is the path."""

import asyncio
import gc
import json
import subprocess
import sys
import threading
import unittest
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import corelane
import numpy as np
from corelane.tensors import (
    MismatchError,
    VersionLostError,
    _fetch,
    _pull,
    publish,
    pull,
)
from pairs import LARGE, PATHS, Pair


def noise(shape: Any, dtype: Any = "f4", seed: int = 0) -> Any:
    return np.random.default_rng(seed).integers(1, 100, shape).astype(dtype)


def blank(tensors: dict[str, Any]) -> dict[str, Any]:
    return {name: np.zeros(it.shape, it.dtype) for name, it in tensors.items()}


@contextmanager
def halfway(*workers: corelane.Client) -> Iterator[threading.Semaphore]:
    """These workers' pulls stop at their middle until the block ends. Each says when it is there."""
    post, arrived, go = _fetch.Fetch._post, threading.Semaphore(0), threading.Event()
    names = [it.name + "+tensors" for it in workers]

    async def late(reading: Any) -> None:
        await reading
        arrived.release()
        while not go.is_set():
            await asyncio.sleep(0.002)

    def held(fetch: Any, *arguments: Any, **options: Any) -> None:
        before = len(fetch._reads)
        post(fetch, *arguments, **options)
        starts = [fetch._have, *(it.end for it in fetch._reads)]
        for at in range(before, len(fetch._reads)):
            read, spawn = fetch._reads[at], fetch._station.spawn
            is_middle = starts[at] <= len(fetch._chunks) // 2 < read.end
            if is_middle and fetch._station.client.name in names:
                fetch._reads[at] = read._replace(task=spawn(late(read.task)))

    with mock.patch.object(_fetch.Fetch, "_post", held):
        try:
            yield arrived
        finally:
            go.set()


class Weights(Pair):
    """`b` publishes, and `a` pulls."""

    def pull(self, into: Any, **options: Any) -> corelane.tensors.Pulled:
        return pull(self.a, self.to_b, "w", into=into, **options).wait()

    def same(self, found: dict[str, Any], wanted: dict[str, Any]) -> None:
        for name, tensor in found.items():
            np.testing.assert_array_equal(tensor, wanted[name], name)


class Shapes(Weights):
    def test_every_kind_arrives_from_where_it_lies(self) -> None:
        tied, fixed = noise((64, 64)), noise(9, "f2")
        fixed.flags.writeable = False
        theirs = {"in": tied, "out": tied, "fixed": fixed, "large": noise(LARGE)}
        theirs |= {"one": noise(()), "none": noise((0, 3)), "days": noise(5, "M8[D]")}
        theirs |= {f"bias.{n}": noise(7, "i2", n) for n in range(300)}
        mine = blank(theirs)
        mine["out"] = mine["in"]
        publish(self.b, "w", theirs)
        tied += 1
        pulled = self.pull(mine)
        self.same(mine, theirs)
        nbytes = sum(it.nbytes for it in theirs.values()) - tied.nbytes
        self.assertEqual(pulled, (1, nbytes, (self.b.address,)))
        self.assertFalse(self.b.recv().done() or self.a.recv().done())

    def test_any_strides_meet_any_others_and_touch_nothing_between(self) -> None:
        chance = np.random.default_rng(7)

        def view(shape: Any, dtype: str) -> tuple[Any, Any]:
            order = chance.permutation(len(shape))
            steps = chance.choice([1, 1, 1, 2, -1, 3], len(shape))
            whole = np.zeros([shape[it] * abs(steps[it]) + 1 for it in order], dtype)
            turned = whole.transpose(np.argsort(order))
            stepped = turned[tuple(slice(None, None, it) for it in steps)]
            return whole, stepped[tuple(map(slice, shape))]

        theirs, mine, wholes = {}, {}, {}
        for name in map(str, range(60)):
            shape = chance.choice([1, 3, 20, 70], chance.integers(1, 4))
            dtype = chance.choice(["u1", "f2", "f8", "c16"])
            theirs[name] = view(shape, dtype)[1]
            theirs[name][...] = noise(shape, dtype, int(name))
            wholes[name], mine[name] = view(shape, dtype)
        theirs["spread"] = np.broadcast_to(noise(50), (90, 50))
        mine["spread"] = np.zeros((90, 50), "f4")
        publish(self.b, "w", theirs)
        self.pull(mine)
        self.same(mine, theirs)
        for name, whole in wholes.items():
            self.assertEqual(np.count_nonzero(whole), mine[name].size)

    def test_a_transposed_matrix_is_not_fetched_element_by_element(self) -> None:
        theirs = {"m": noise((2200, 2000), "u1").T}
        mine = blank(theirs)
        publish(self.b, "w", theirs)
        post, counts = _fetch.Fetch._post, []

        def counted(fetch: Any, *arguments: Any) -> None:
            counts.append(sum(len(it.pages) for it in fetch._share.moves))
            post(fetch, *arguments)

        with mock.patch.object(_fetch.Fetch, "_post", counted):
            self.pull(mine)
        self.same(mine, theirs)
        self.assertEqual(max(counts), 1)

    def test_the_two_sides_may_be_sharded_differently(self) -> None:
        whole, norm = noise((90, 400)), noise(400)
        others = [self.attach(**PATHS[self.path][1]) for _ in range(2)]
        addresses = [it.address for it in (self.b, *others)]
        for rank, client in enumerate((self.b, *others)):
            rows: Any = np.s_[30 * rank : 30 * rank + 30]
            publish(
                client, "w", {"m": whole[rows].copy(), "norm": norm}, slices={"m": rows}
            )
        for part in (np.s_[:, :200], np.s_[..., 200:], np.s_[20:70, 3:5], np.s_[:]):
            mine = blank({"m": whole[part], "norm": norm})
            pull(self.a, addresses, "w", into=mine, slices={"m": part}).wait()
            self.same(mine, {"m": whole[part], "norm": norm})
        with self.assertRaisesRegex(
            MismatchError, r"no publisher has 'm'\[30:60, 0:400\]"
        ):
            pull(self.a, addresses[::2], "w", into=mine).wait()

        # One publisher is ahead, so the pull waits for the others.
        publish(
            others[0],
            "w",
            {"m": whole[30:60] + 1, "norm": norm},
            slices={"m": np.s_[30:60]},
        )
        pulling = pull(self.a, addresses, "w", into=mine)
        self.assertRaises(TimeoutError, pulling.wait, timeout=0.1)
        for client, rows in ((self.b, np.s_[:30]), (others[1], np.s_[60:])):
            publish(
                client, "w", {"m": whole[rows] + 1, "norm": norm}, slices={"m": rows}
            )
        self.assertEqual(pulling.wait().version, 2)
        self.same(mine, {"m": whole + 1, "norm": norm})

    def test_a_mismatch_is_named_and_nothing_is_written(self) -> None:
        theirs = {"x": noise((4, 6)), "y": noise((4, 6), seed=1)}
        publish(self.b, "w", theirs)
        x, y = blank(theirs).values()
        for into, words in [
            ({"x": x, "y": y, "z": y.copy()}, "nobody publishes 'z'"),
            ({"x": x}, "no tensor here for 'y'"),
            ({"x": x, "y": y.reshape(6, 4)}, r"'y' has the shape \(6, 4\)"),
            ({"x": x, "y": y[:2]}, r"\(4, 6\) as published"),
            ({"x": x, "y": y.ravel()}, r"'y' has the shape \(24,\)"),
            ({"x": x, "y": y.view("i4")}, "int32 here, and float32"),
            ({"x": x, "y": x}, "one tensor here"),
        ]:
            with self.assertRaisesRegex(MismatchError, words) as caught:
                self.pull(into)
            self.assertFalse(caught.exception.outcome_is_unknown or x.any() or y.any())
        self.pull({"x": x}, strict=False)
        self.same({"x": x}, theirs)

    def test_bad_arguments_are_refused_at_once(self) -> None:
        x, invalid = noise((4, 6)), corelane.InvalidInputError
        overlapping = np.lib.stride_tricks.as_strided(x, (4, 6), (4, 4))
        cases: list[tuple[Any, Any, str]] = [
            ([x], None, "dict"),
            ({1: x}, None, "string"),
            ({"x": [1.0]}, None, "not an array"),
            ({"x": x.astype(object)}, None, "objects"),
            ({"x": b"fixed"}, None, "read-only"),
            ({"x": overlapping}, None, "overlap"),
            ({"x": x}, {"y": np.s_[:]}, "no tensor"),
        ]
        for index in (np.s_[0:5], np.s_[-4:], np.s_[0:8:2], 0, np.s_[:, :, :]):
            cases.append(({"x": x}, {"x": index}, "no slice"))
        for into, slices, words in cases:
            with self.assertRaisesRegex(invalid, words):
                pull(self.a, self.to_b, "w", into=into, slices=slices)
        self.assertRaisesRegex(invalid, "timeout", self.pull, {"x": x}, timeout=-1)
        publish(self.b, "w", {"x": x}, version=5)
        self.assertRaisesRegex(
            invalid, "follow", publish, self.b, "w", {"x": x}, version=5
        )

    def test_malformed_requests_are_logged_and_others_still_served(self) -> None:
        theirs = {"x": noise(5)}
        publish(self.b, "w", theirs)
        station = self.a.peer(
            self.b.address.replace(self.b.name, self.b.name + "+tensors")
        )
        hello = json.dumps({"protocol": 1, "service": "version", "tag": 2}).encode()
        with self.assertLogs("corelane") as logs:
            for data in (b"\x80\x04N.", b"[]", hello):
                self.a.send(station, data).wait()
            self.eventually(lambda: len(logs.output) == 3)
        self.pull(blank(theirs))


class Versions(Weights):
    def setUp(self) -> None:
        super().setUp()
        self.theirs = {"x": noise(LARGE // 2), "y": noise(100)}
        self.mine = blank(self.theirs)

    def start(self, **options: Any) -> Any:
        return pull(self.a, self.to_b, "w", into=self.mine, **options)

    def test_a_pull_waits_for_its_version_and_says_what_there_was(self) -> None:
        with self.assertRaisesRegex(corelane.TimedOutError, "published nothing"):
            self.pull(self.mine, timeout=0.05)
        pulling = self.start(min_version=8)
        publish(self.b, "w", self.theirs, version=7)
        self.assertEqual(self.pull(blank(self.theirs)).version, 7)
        with self.assertRaisesRegex(corelane.TimedOutError, "it had version 7 of 'w'"):
            self.pull(self.mine, min_version=9, timeout=1)
        self.assertFalse(pulling.done())
        self.assertEqual(publish(self.b, "w", self.theirs).retire(1).wait(), 1)
        self.assertEqual(pulling.wait().version, 8)

    def test_retiring_waits_for_readers_and_admits_no_more(self) -> None:
        publication = publish(self.b, "w", self.theirs)
        with halfway(self.a) as arrived:
            pulling = self.start()
            arrived.acquire()
            retiring = publication.retire()
            self.assertRaises(TimeoutError, self.pull, blank(self.theirs), timeout=0.1)
            self.assertFalse(retiring.done())
        self.assertEqual((retiring.wait(), pulling.wait().version), (1, 1))
        self.same(self.mine, self.theirs)
        with self.assertRaisesRegex(corelane.TimedOutError, "0 of 2 workers"):
            publish(self.b, "w", self.theirs).retire(2, timeout=0.01).wait()

    def test_a_pull_whose_version_is_taken_away_fails(self) -> None:
        for is_retired in (True, False):
            publication = publish(self.b, "w", self.theirs)
            with halfway(self.a) as arrived:
                pulling = self.start()
                arrived.acquire()
                if is_retired:
                    with self.assertLogs("corelane"):
                        self.assertEqual(publication.retire(timeout=0.01).wait(), 0)
                else:
                    publish(self.b, "w", {**self.theirs, "y": noise(100)})
            with self.assertRaises(VersionLostError) as caught:
                pulling.wait()
            self.assertTrue(caught.exception.outcome_is_unknown)

    def test_a_version_in_other_memory_lets_the_readers_of_the_last_finish(
        self,
    ) -> None:
        publish(self.b, "w", self.theirs)
        with halfway(self.a) as arrived:
            pulling = self.start()
            arrived.acquire()
            publish(self.b, "w", blank(self.theirs))
        self.assertEqual(pulling.wait().version, 1)
        self.same(self.mine, self.theirs)

    def test_a_worker_that_dies_holds_up_nobody_and_may_return(self) -> None:
        script = f"""
import corelane, numpy as np, weights
client = corelane.attach("worker", **{PATHS[self.path][0]})
into = dict(x=np.zeros({LARGE // 2}, "f4"), y=np.zeros(100, "f4"))
with weights.halfway(client) as arrived:
    corelane.tensors.pull(client, {self.b.address!r}, "w", into=into)
    print(arrived.acquire(), flush=True)
    input()"""
        publication, pipe = publish(self.b, "w", self.theirs), subprocess.PIPE
        command = [sys.executable, "-c", script]
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, cwd=sys.path[0]
        ) as worker:
            assert worker.stdout
            self.assertEqual(worker.stdout.readline(), b"True\n")
            worker.kill()
        with self.assertNoLogs("corelane"):
            self.assertEqual(publication.retire().wait(), 0)
        publish(self.b, "w", self.theirs)
        again = self.attach(name="worker", thread_mode="single", **PATHS[self.path][0])
        self.assertEqual(pull(again, self.b.address, "w", self.mine).wait().version, 2)

    def test_closing_either_client_ends_a_pull(self) -> None:
        publish(self.b, "w", self.theirs)
        other = self.attach(**PATHS[self.path][0])
        with halfway(self.a, other) as arrived:
            pulling = self.start()
            closed = pull(other, self.b.address, "w", blank(self.theirs))
            arrived.acquire()
            other.close()
            self.assertRaises(corelane.ClosedError, closed.wait)
            self.b.close()
        self.assertRaises((corelane.PeerLostError, VersionLostError), pulling.wait)

    def test_a_pull_can_be_awaited_and_is_over_when_its_task_is(self) -> None:
        async def work() -> None:
            publication = publish(self.b, "w", self.theirs)
            with halfway(self.a) as arrived:
                pulling = self.start()
                task = asyncio.create_task(pulling)
                await asyncio.to_thread(arrived.acquire)
                task.cancel()
                await asyncio.wait([task])
                self.assertTrue(task.cancelled() and pulling.done())
            pulled, count = await asyncio.gather(self.start(), publication.retire(1))
            self.assertEqual((pulled.version, count), (1, 1))

        asyncio.run(work())
        self.same(self.mine, self.theirs)

    def test_tensors_are_kept_alive_only_while_they_are_in_use(self) -> None:
        alive = [weakref.ref(it["x"]) for it in (self.theirs, self.mine)]
        publication = publish(self.b, "w", self.theirs)
        del self.theirs
        self.pull(self.mine)
        del self.mine
        self.eventually(lambda: gc.collect() >= 0 and alive[1]() is None)
        self.assertIsNotNone(alive[0]())
        publication.retire().wait()
        self.eventually(lambda: alive[0]() is None)
        for client in (self.a, self.b):
            registry = corelane.tensors._roles[client].station.registry
            self.eventually(lambda it=registry: not it._entries)  # type: ignore[misc]

    def test_a_dropped_pull_that_fails_is_logged(self) -> None:
        with self.assertLogs("corelane") as logs:
            self.start(timeout=0.01)
            self.eventually(lambda: gc.collect() >= 0 and bool(logs.output))
        self.assertRegex(logs.output[0], "nobody waited for.*timed out")


class Chains(Weights):
    def setUp(self) -> None:
        if "settings" not in PATHS[self.path][0]:
            self.skipTest("the publisher's own host needs no chain")
        super().setUp()
        self.theirs = {"x": noise(LARGE), "turned": noise((300, 500)).T}
        self.publication = publish(self.b, "w", self.theirs)
        settings = PATHS[self.path][0]["settings"]
        self.second, self.third = (
            self.attach(settings=settings | {"engine.slice": size})
            for size in ("32KiB", "512KiB")
        )

    def start(self, worker: corelane.Client) -> tuple[Any, dict[str, Any]]:
        into = blank(self.theirs)
        return pull(worker, self.b.address, "w", into=into), into

    def test_workers_fetch_from_those_that_came_before(self) -> None:
        workers, pulls = [self.a, self.second, self.third], []
        with halfway(self.a) as arrived, mock.patch.object(_fetch, "SILENCE", 60):
            for worker in workers:
                pulls.append(self.start(worker))
                if worker is self.a:
                    arrived.acquire()
                self.eventually(lambda: bool(pulls[-1][1]["x"].any()))
        for (pulling, into), source in zip(pulls, [self.b, *workers]):
            self.assertEqual(pulling.wait().sources[0], source.address)
            self.same(into, self.theirs)
        self.assertEqual(self.publication.retire().wait(), 3)

    def test_a_fast_link_takes_several_chunks_with_one_read(self) -> None:
        self.theirs = {str(n): noise(LARGE // 4 + n, "f4", n) for n in range(20)}
        publish(self.b, "w", self.theirs)
        advance = _fetch.Fetch._advance
        with (
            mock.patch.object(_fetch, "READ_TIME", 1000),
            mock.patch.object(
                _fetch.Fetch, "_advance", autospec=True, side_effect=advance
            ) as reads,
        ):
            pulling, mine = self.start(self.a)
            pulling.wait()
        self.same(mine, self.theirs)
        self.assertLess(reads.call_count, len(reads.call_args[0][0]._chunks))

    def test_a_follower_outlives_its_source_and_gets_none_of_its_later_bytes(
        self,
    ) -> None:
        with halfway(self.a) as arrived:
            first, theirs = self.start(self.a)
            arrived.acquire()
            second, mine = self.start(self.second)
            self.eventually(lambda: bool(mine["x"][LARGE // 3]))
            first.close()
            theirs["x"][:] = -1
            self.assertEqual(second.wait().sources, (self.a.address, self.b.address))
        self.same(mine, self.theirs)

    def test_a_silent_source_is_passed_over(self) -> None:
        thaw = threading.Event()
        with halfway(self.a) as arrived, mock.patch.object(_fetch, "SILENCE", 0.2):
            first, _ = self.start(self.a)
            arrived.acquire()
            corelane.tensors._roles[self.a].station.call(thaw.wait)
            try:
                second, mine = self.start(self.second)
                self.assertEqual(second.wait().sources, (self.b.address,))
            finally:
                thaw.set()
        first.wait()
        self.same(mine, self.theirs)

    def test_a_stuck_follower_is_cut_off_before_its_source_returns(self) -> None:
        # With a narrow window, a follower that is far behind leaves before it gets stuck.
        stays = mock.patch.object(_fetch, "WINDOW", 10_000)
        impatient = mock.patch.object(_pull, "SILENCE", 0.05)
        with stays, impatient, halfway(self.second) as stuck:
            with halfway(self.a) as arrived:
                first, theirs = self.start(self.a)
                arrived.acquire()
                second, mine = self.start(self.second)
                self.eventually(lambda: bool(mine["x"].any()))
                station = corelane.tensors._roles[self.a].station
                key = next(iter(station.registry._entries.values()))[0].key
            first.wait()
            theirs["x"][:] = -1
            peer, sink = self.b.peer(station.client.address), self.b.alloc(key.nbytes)
            self.assertRaises(corelane.BadKeyError, self.b.read(peer, sink, key).wait)
            stuck.acquire()
        second.wait()
        self.same(mine, self.theirs)


if __name__ == "__main__":
    Pair.path = sys.argv.pop(1)
    unittest.main(failfast=True)
