"""NIXL agents in a ring read and write each other's pages. Nothing here is Corelane's.

Start one for each rank, with a folder that they all see:

    python exchange.py BACKEND RANK RANKS FOLDER

Each prints digests of its memory and the notifications that it got, which no back end may change.
"""

import hashlib
import os
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
from nixl_cu12 import nixl_agent, nixl_agent_config

LAYERS, PAGES, PAGE = 3, 64, 4096


def until(holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 100
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.002)


def pages(starts: list[int], numbers: Any) -> list[tuple[int, int, int]]:
    return [(start + int(page) * PAGE, PAGE, 0) for page in numbers for start in starts]


def main(backend: str, rank: int, ranks: int, folder: Path) -> None:
    agent = nixl_agent(f"agent {rank}", nixl_agent_config(backends=[backend]))
    random = np.random.default_rng(rank)
    own = random.integers(0, 256, (LAYERS, PAGES * PAGE), np.uint8)
    memory = {"own": own} | {
        it: np.zeros_like(own) for it in ("read", "written", "copied")
    }
    starts = {name: [layer.ctypes.data for layer in it] for name, it in memory.items()}
    regions = [(start, PAGES * PAGE, 0, "") for it in starts.values() for start in it]
    registered = agent.register_memory(regions, "DRAM")

    def gather(stage: str, value: Any = None) -> list[Any]:
        (folder / f"{rank}.new").write_bytes(pickle.dumps(value))
        (folder / f"{rank}.new").rename(folder / f"{rank}.{stage}")
        files = [folder / f"{other}.{stage}" for other in range(ranks)]
        until(lambda: all(file.exists() for file in files))
        return [pickle.loads(file.read_bytes()) for file in files]

    def move(kind: str, target: str, local: Any, remote: Any, *notes: bytes) -> None:
        sides = [agent.get_xfer_descs(side, "DRAM") for side in (local, remote)]
        handle = agent.initialize_xfer(kind, *sides, target)
        for note in notes:
            agent.transfer(handle, note)
            until(lambda: agent.check_xfer_state(handle) == "DONE")
        handle.release()

    cards = gather("card", (agent.get_agent_metadata(), starts))
    names = {
        other: agent.add_remote_agent(metadata).decode()
        for other, (metadata, _) in enumerate(cards)
        if other != rank
    }
    following, preceding = (rank + 1) % ranks, (rank - 1) % ranks
    source, sink = cards[following][1]["own"], cards[preceding][1]["written"]
    in_order, mixed = range(PAGES), random.permutation(PAGES)
    scattered = pages(starts["own"], mixed)
    move(
        "READ",
        names[following],
        pages(starts["read"], in_order),
        pages(source, mixed),
        b"read",
    )
    move(
        "WRITE",
        names[preceding],
        scattered,
        pages(sink, in_order),
        b"wrote",
        b"again\0\xff",
    )
    move("WRITE", names[preceding], scattered[:1], pages(sink[:1], [5]), b"one page")
    move("WRITE", agent.name, scattered, pages(starts["copied"], in_order), b"")
    for name in names.values():
        agent.send_notif(name, b"long " * 10_000)

    until(lambda: sum(map(len, agent.update_notifs().values())) == 4 + len(names))
    for name, data in memory.items():
        print(rank, name, hashlib.sha256(data.tobytes()).hexdigest()[:16])
    for sender, notes in sorted(agent.notifs.items()):
        print(rank, "from", sender, sorted((note[:10], len(note)) for note in notes))

    gather("done")
    for name in names.values():
        agent.remove_remote_agent(name)
    agent.deregister_memory(registered)
    gather("left")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
    # With UCX, the libnl in NIXL 1.4.0's wheel crashes in its exit handler.
    sys.stdout.flush()
    os._exit(0)
