"""Times NIXL reads of 64 MiB in scattered pages, between two processes on this host.

python read_speed.py BACKEND [PAGE_BYTES]
"""

import multiprocessing
import os
import statistics
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
from nixl_cu12 import nixl_agent, nixl_agent_config

TOTAL, ROUNDS = 64 << 20, 20


def contents() -> Any:
    return np.arange(TOTAL // 8, dtype=np.uint64)


def start(name: str, backend: str, memory: Any) -> Any:
    agent = nixl_agent(name, nixl_agent_config(backends=[backend]))
    agent.register_memory([(memory.ctypes.data, TOTAL, 0, "")], "DRAM")
    return agent


def own(backend: str, pipe: Connection) -> None:
    memory = contents()
    agent = start("owner", backend, memory)
    pipe.send((agent.get_agent_metadata(), memory.ctypes.data))
    pipe.recv()


def main(backend: str, page: int) -> None:
    pipe, far_end = multiprocessing.Pipe()
    owner = multiprocessing.get_context("spawn").Process(
        target=own, args=(backend, far_end), daemon=True
    )
    owner.start()
    far_end.close()
    memory = np.zeros(TOTAL // 8, np.uint64)
    agent = start("reader", backend, memory)
    metadata, remote_start = pipe.recv()
    agent.add_remote_agent(metadata)

    here, there = (
        np.random.default_rng(seed).permutation(TOTAL // page) for seed in (1, 2)
    )
    sides = [
        agent.get_xfer_descs(
            [(first + int(it) * page, page, 0) for it in numbers], "DRAM"
        )
        for first, numbers in ((memory.ctypes.data, here), (remote_start, there))
    ]
    handle = agent.initialize_xfer("READ", *sides, "owner")
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        times.append(time.perf_counter() - began)
    handle.release()
    shape = (-1, page // 8)
    if not np.array_equal(
        memory.reshape(shape)[here], contents().reshape(shape)[there]
    ):
        sys.exit("the pages are wrong")
    print(
        f"{backend}: {TOTAL / statistics.median(times) / 1e9:.2f} GB/s in {page}-byte pages"
    )
    pipe.send(None)
    owner.join()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 4096)
    # With UCX, the libnl in NIXL 1.4.0's wheel crashes in its exit handler.
    sys.stdout.flush()
    os._exit(0)
