"""Times page lists from Python, by turns with the same work in Rust: `corelane-bench pages`.

python pages_speed.py CORELANE_BENCH [ROUNDS]
"""

import json
import statistics
import subprocess
import sys
import time

import corelane
import numpy as np

PAGE, PAGES, SECONDS = 4096, 16384, 1.0


def python_rate() -> float:
    """Writes every other page of one shared region into another, in a random order on each side."""
    with corelane.attach() as client, corelane.attach() as owner:
        source, sink = (it.alloc(2 * PAGES * PAGE) for it in (client, owner))
        sent, arrived = (
            np.frombuffer(memoryview(it), np.uint64).reshape(2 * PAGES, -1)
            for it in (source, sink)
        )
        sent[:] = np.arange(sent.size).reshape(sent.shape)
        here, there = (
            2 * np.random.default_rng(seed).permutation(PAGES) for seed in (1, 2)
        )
        peer, pages = client.peer(owner.address), corelane.page_list(here, there, PAGE)
        for seconds in (SECONDS / 5, SECONDS):  # The first pass warms up.
            began, lists = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - began) < seconds:
                client.write(peer, source, sink.key, pages).wait()
                lists += 1
        if not np.array_equal(sent[here], arrived[there]):
            sys.exit("the pages are wrong")
        return lists * PAGES * PAGE / elapsed


def rust_rate(bench: str) -> float:
    flags = f"--json --size {PAGE} --pages {PAGES} --seconds {SECONDS} --transport shm --memory shared"
    output = subprocess.check_output([bench, "pages", *flags.split()])
    return float(json.loads(output.splitlines()[-1])["bytes_per_s"])


if __name__ == "__main__":
    rounds = int(sys.argv[2]) if len(sys.argv) > 2 else 7
    pairs = [(python_rate(), rust_rate(sys.argv[1])) for _ in range(rounds)]
    python, rust = (
        statistics.median(rates) / 1e9 for rates in zip(*pairs, strict=True)
    )
    ratios = sorted(ours / theirs for ours, theirs in pairs)
    print(
        f"Python {python:.2f} GB/s, Rust {rust:.2f} GB/s; ratio {statistics.median(ratios):.2f} "
        f"({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )
