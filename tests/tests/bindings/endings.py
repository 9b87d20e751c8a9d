"""Completed sends survive each normal end of a process that embeds its engine."""

import multiprocessing
import os
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import corelane
from pairs import TCP, Pair

COUNT = 100
# Only the end of the process lets go of these.
kept: list[Any] = []
if os.environ.get("ATTACH_AT_IMPORT"):
    kept.append(corelane.attach(settings=TCP))


def report(address: str) -> None:
    kept.append(kept[0] if kept else corelane.attach(settings=TCP))
    peer = kept[0].peer(address)
    for tag in range(COUNT):
        kept[0].send(peer, bytes(4000), tag=tag).wait()


def report_from_a_thread(address: str) -> None:
    def outlive_the_main_thread() -> None:
        threading.main_thread().join()
        report(address)

    kept.append(corelane.attach(settings=TCP))
    kept.append(ThreadPoolExecutor(1))
    kept[-1].submit(int).result()
    threading.Thread(target=outlive_the_main_thread).start()


class Children(Pair):
    path = "tcp"

    def check(self, method: str, work: Any) -> None:
        context: Any = multiprocessing.get_context(method)
        child = context.Process(target=work, args=[self.b.address])
        child.start()
        first = self.b.recv().wait()
        rest = [self.b.recv(first.peer, timeout=20).wait() for _ in range(COUNT - 1)]
        self.assertEqual([it.tag for it in (first, *rest)], list(range(COUNT)))
        # A process that just vanished would be missed only after network.peer_timeout.
        with self.assertRaisesRegex(corelane.PeerLostError, "detached|closed"):
            self.b.recv(first.peer).wait()
        child.join()
        self.assertEqual(child.exitcode, 0)

    def test_each_start_method(self) -> None:
        for method in ("fork", "spawn", "forkserver"):
            for work in (report, report_from_a_thread):
                with self.subTest(method=method, work=work.__name__):
                    self.check(method, work)


class Early(Children):
    def test_each_start_method(self) -> None:
        os.environ["ATTACH_AT_IMPORT"] = "1"
        multiprocessing.set_forkserver_preload([])
        for method in ("spawn", "forkserver"):
            with self.subTest(method=method):
                self.check(method, report)


if __name__ == "__main__":
    unittest.main()
