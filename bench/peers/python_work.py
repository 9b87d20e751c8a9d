"""The Python rows of `corelane-bench compare`: a KV cache's layers, and a model's weights.

Takes the work as JSON, and prints the measured pass as JSON. The first process leads, and starts the
others, which do one step for each line that it writes to them.
"""

import importlib
import json
import os
import statistics
import subprocess
import sys
import time
import zlib
from dataclasses import dataclass
from typing import Any

import corelane
import numpy as np

# A request of 512 tokens in SmolLM2-135M's cache, with 16 tokens a page.
LAYERS, POOL_PAGES, PAGE, REQUEST_PAGES = 60, 256, 6144, 32


@dataclass
class Work:
    kind: str
    hosts: list[dict[str, str]]
    """The variables of each process."""
    cpus: list[int]
    seconds: float
    folder: str


class End:
    """One process's side. Rank 0 times `step`."""

    nbytes: int
    address = ""

    def prepare(self) -> None:
        """Changes the data, so that each step has new bytes to move."""

    def step(self, address: str) -> None:
        raise NotImplementedError

    def checksum(self) -> int:
        raise NotImplementedError


class Layers(End):
    """Rank 0 reads a request's pages out of 60 regions, or out of one."""

    def __init__(self, work: Work, rank: int) -> None:
        self.client = corelane.attach()
        self.address, self.nbytes = self.client.address, LAYERS * REQUEST_PAGES * PAGE
        chance = np.random.default_rng(0)
        tables = [chance.permutation(POOL_PAGES)[:REQUEST_PAGES] for _ in range(2)]
        self.cache, self.table = (
            np.zeros((LAYERS, POOL_PAGES, PAGE), np.uint8),
            tables[rank],
        )
        self.cache[:, self.table] = chance.integers(
            0, 256 if rank else 1, self.cache[:, self.table].shape
        )
        if work.kind == "slab":
            starts = np.arange(LAYERS)[:, None] * POOL_PAGES
            tables = [(starts + table).ravel() for table in tables]
        self.pages = corelane.page_list(tables[0], tables[1], PAGE)
        arrays = [self.cache] if work.kind == "slab" else list(self.cache)
        self.regions = [self.client.register(array) for array in arrays]
        self.rank = rank

    def step(self, address: str) -> None:
        """A hundred requests, one at a time."""
        if self.rank:
            packed = b"".join(bytes(region.key) for region in self.regions)
            self.client.send(self.client.peer(address), packed).wait()
            for _ in range(100):
                self.client.recv().wait()
            return
        offer = self.client.recv().wait()
        size = offer.nbytes // len(self.regions)
        keys = [
            corelane.Key(offer.data[at : at + size])
            for at in range(0, offer.nbytes, size)
        ]
        for _ in range(100):
            self.client.read(
                offer.peer, self.regions, keys, self.pages, notify=(0, b"")
            ).wait()

    def checksum(self) -> int:
        return zlib.crc32(self.cache[:, self.table].tobytes())


def smollm2_shapes() -> list[tuple[int, ...]]:
    """Those of SmolLM2-135M's 272 parameters."""
    width, keys, inner = 576, 192, 1536
    layer: list[tuple[int, ...]] = [
        (width,),
        (width, width),
        (keys, width),
        (inner, width),
    ] * 2
    return [(49152, width), *[*layer, (width, inner)] * 30, (width,)]


class Weights(End):
    def __init__(self, work: Work, rank: int) -> None:
        self.kind, self.rank, self.ranks = work.kind, rank, len(work.hosts)
        self.version = 0
        if work.kind == "chain":
            tensors: list[Any] = [np.ones(1 << 20, np.uint8) for _ in range(64)]
            self.views = tensors
        else:
            # Imported here, as the lint tools run where it is not installed.
            self.torch: Any = importlib.import_module("torch")
            self.torch.set_num_threads(1)
            tensors = [
                self.torch.ones(it, dtype=self.torch.bfloat16)
                for it in smollm2_shapes()
            ]
            self.views = [it.view(self.torch.uint8).view(-1).numpy() for it in tensors]
        self.tensors = {f"model.layers.{n}.weight": it for n, it in enumerate(tensors)}
        self.nbytes = sum(it.nbytes for it in self.views)
        if work.kind.startswith("gloo"):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            store = f"file://{work.folder}/store"
            self.torch.distributed.init_process_group(
                "gloo", store, rank=rank, world_size=self.ranks
            )
        else:
            self.client = corelane.attach(timeout=100)
            self.address = self.client.address

    def prepare(self) -> None:
        for number, view in enumerate(self.views):
            view[::509] = (self.version + number) % 251

    def step(self, address: str) -> None:
        self.version += 1
        if self.kind.startswith("gloo"):
            gloo, tensors = self.torch.distributed, list(self.tensors.values())
            if self.kind == "gloo-buckets":
                gloo._broadcast_coalesced(gloo.group.WORLD, tensors, 25 << 20, 0)
            else:
                for sending in [gloo.broadcast(it, 0, async_op=True) for it in tensors]:
                    sending.wait()
        elif self.rank:
            pull = corelane.tensors.pull
            pull(
                self.client, address, "policy", self.tensors, min_version=self.version
            ).wait()
        else:
            publication = corelane.tensors.publish(self.client, "policy", self.tensors)
            publication.retire(readers=self.ranks - 1).wait()

    def checksum(self) -> int:
        return sum(zlib.crc32(view) for view in self.views)


def follow(end: End) -> None:
    print(flush=True)
    for line in sys.stdin:
        if line == "check\n":
            print(end.checksum(), flush=True)
        else:
            end.step(line.strip())
            print(flush=True)


def lead(work: Work, make: type[Layers] | type[Weights]) -> None:
    others = [
        subprocess.Popen(
            [sys.executable, *sys.argv[:2], str(rank)],
            env=os.environ | work.hosts[rank],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
        )
        for rank in range(1, len(work.hosts))
    ]
    inputs = [it.stdin for it in others if it.stdin]
    outputs = [it.stdout for it in others if it.stdout]
    end = make(work, 0)
    times: list[float] = []

    def answers() -> list[str]:
        lines = [output.readline() for output in outputs]
        return lines if all(lines) else sys.exit("a worker has ended")

    answers()
    # The first step connects and registers, and does not count.
    while len(times) < 2 or sum(times[1:]) < work.seconds:
        end.prepare()
        began = time.perf_counter()
        for pipe in inputs:
            print(end.address, file=pipe)
        end.step("")
        answers()
        times.append(time.perf_counter() - began)
    for pipe in inputs:
        print("check", file=pipe)
    result = {
        "seconds": sum(times[1:]),
        "ops": len(times[1:]) * (100 if make is Layers else 1),
        "percentiles": [[50, 1e9 * statistics.median(times[1:])]] * (make is Weights),
        "is_sound": set(map(int, answers())) == {end.checksum()},
    }
    print(f"bytes: {end.nbytes}", json.dumps(result), sep="\n", flush=True)
    for pipe in inputs:
        pipe.close()
    for other in others:
        other.wait()


def main() -> None:
    work = Work(**json.loads(sys.argv[1]))
    os.sched_setaffinity(0, work.cpus)
    make = Layers if work.kind in ("layers", "slab") else Weights
    if sys.argv[2:]:
        follow(make(work, int(sys.argv[2])))
    else:
        lead(work, make)


if __name__ == "__main__":
    main()
