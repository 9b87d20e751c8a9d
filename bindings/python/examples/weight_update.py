"""A trainer changes its weights in place, and three workers pull each version."""

import multiprocessing
from typing import Any

import corelane
import numpy as np

WORKERS, STEPS = 3, 4


def state_dict() -> dict[str, Any]:
    """In place of a model's."""
    return {f"layers.{n}.weight": np.zeros((256, 256), np.float32) for n in range(30)}


def work() -> None:
    weights = state_dict()
    with corelane.attach() as client:
        for step in range(1, STEPS + 1):
            corelane.tensors.pull(
                client, "trainer", "policy", into=weights, min_version=step
            ).wait()
            assert all((tensor == step).all() for tensor in weights.values())


def train() -> None:
    weights = state_dict()
    with corelane.attach("trainer") as client:
        for step in range(1, STEPS + 1):
            for tensor in weights.values():
                tensor += 1  # In place of an optimiser's step.
            publication = corelane.tensors.publish(
                client, "policy", weights, version=step
            )
            count = publication.retire(readers=WORKERS).wait()
            print(f"{count} workers have version {step}")


if __name__ == "__main__":
    for _ in range(WORKERS):
        multiprocessing.Process(target=work).start()
    train()
