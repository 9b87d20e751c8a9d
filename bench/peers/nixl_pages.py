"""NIXL's side of `corelane-bench compare`: writes a page list between two processes, over UCX.

Takes a JSON file with the work, and prints the measured pass as JSON.
"""

import importlib
import json
import multiprocessing
import os
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


@dataclass
class Work:
    """Pages of `size` bytes at these offsets, in regions of `span` bytes."""

    size: int
    span: int
    local: list[int]
    remote: list[int]
    cpus: list[int]
    passes: list[float]
    progress_thread: bool


class End:
    """An agent with one registered region."""

    def __init__(self, name: str, cpu: int, work: Work) -> None:
        os.sched_setaffinity(0, {cpu})
        # Imported here, as the lint tools run where these packages are not installed.
        nixl = importlib.import_module("nixl_cu12")
        self.numpy: Any = importlib.import_module("numpy")
        self.work = work
        has_thread = work.progress_thread and name == "target"
        config = nixl.nixl_agent_config(enable_prog_thread=has_thread, backends=[])
        self.agent: Any = nixl.nixl_agent(name, config)
        # With error handling, UCX would refuse shared memory.
        self.agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})
        padded = self.numpy.ones(work.span + 4096, dtype="uint8")
        self.memory: Any = padded[-padded.ctypes.data % 4096 :][: work.span]
        self.address: int = self.memory.ctypes.data
        self.agent.register_memory([(self.address, work.span, 0, "")], "DRAM")

    def pattern(self) -> Any:
        """The source's bytes."""
        return self.numpy.random.default_rng(0).integers(
            0, 256, self.work.span, dtype="uint8"
        )

    def pages(self, address: int, offsets: list[int]) -> Any:
        """A descriptor list."""
        pages = [(address + offset, self.work.size, 0) for offset in offsets]
        return self.agent.get_xfer_descs(pages, "DRAM")


def target(work: Work, pipe: Connection, other_end: Connection) -> None:
    """Makes progress until told to stop, and answers whether the pages arrived."""
    other_end.close()
    end = End("target", work.cpus[1], work)
    pipe.send((end.agent.get_agent_metadata(), end.address))
    while not work.progress_thread and not pipe.poll():
        for _ in range(1000):
            end.agent.get_new_notifs()
    pipe.recv()
    source, size = end.pattern(), work.size
    pairs = zip(work.local, work.remote, strict=True)
    pipe.send(
        all((source[a : a + size] == end.memory[b : b + size]).all() for a, b in pairs)
    )
    pipe.poll(None)


def initiate(end: End, work: Work, pipe: Connection) -> dict[str, object]:
    """Prepares the transfer once, which NIXL allows, and repeats it."""
    end.memory[:] = end.pattern()
    metadata, address = pipe.recv()
    end.agent.add_remote_agent(metadata)
    local, remote = end.pages(end.address, work.local), end.pages(address, work.remote)
    transfer = end.agent.initialize_xfer("WRITE", local, remote, "target")
    ops, elapsed = 0, 0.0
    for seconds in work.passes:
        ops, elapsed, start = 0, 0.0, time.perf_counter()
        while elapsed < seconds:
            state = end.agent.transfer(transfer)
            while state == "PROC":
                state = end.agent.check_xfer_state(transfer)
            if state != "DONE":
                raise RuntimeError(f"the transfer ended as {state}")
            ops, elapsed = ops + 1, time.perf_counter() - start
    pipe.send(None)
    return {"seconds": elapsed, "ops": ops, "percentiles": [], "is_sound": pipe.recv()}


def main() -> None:
    """Runs the target in a child process, and the initiator here."""
    work = Work(**json.loads(Path(sys.argv[1]).read_text()))
    context = multiprocessing.get_context("fork")
    near, far = context.Pipe()
    child = context.Process(target=target, args=(work, far, near), daemon=True)
    child.start()
    far.close()
    end = End("initiator", work.cpus[0], work)
    print(json.dumps(initiate(end, work, near)), flush=True)
    child.kill()
    child.join()
    # NIXL crashes if the interpreter takes an agent apart.
    os._exit(0)


if __name__ == "__main__":
    main()
