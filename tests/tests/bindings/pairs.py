"""Two clients for each test, joined directly, through a daemon's core, over TCP, or over RDMA."""

import time
import unittest
from collections.abc import Callable
from typing import Any

import corelane

LARGE = 1 << 20
TCP = {"network.listen": "127.0.0.1:0", "select.transports": "tcp"}
RDMA = TCP | {"select.transports": "rc_mlx5"}
# The options of the two ends. Clients with equal settings would share an engine.
PATHS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "direct": ({}, {}),
    "engine": ({"direct": False}, {"direct": False}),
    "tcp": ({"settings": TCP}, {"settings": TCP | {"engine.slice": "128KiB"}}),
    # For a process on the NIC model.
    "rdma": ({"settings": RDMA}, {"settings": RDMA | {"engine.slice": "128KiB"}}),
}


class Pair(unittest.TestCase):
    path = "direct"

    def attach(self, **options: Any) -> corelane.Client:
        client = corelane.attach(**{"timeout": 60, **options})
        self.addCleanup(client.close)
        return client

    def setUp(self) -> None:
        self.a, self.b = (self.attach(**options) for options in PATHS[self.path])
        self.to_b = self.a.peer(self.b.address)

    def eventually(self, holds: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 60
        while not holds():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.001)
