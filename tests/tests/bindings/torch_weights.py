"""corelane.tensors with PyTorch's tensors, on a GPU if there is one. The first argument is the path."""

import gc
import sys
import unittest
from typing import Any

import corelane
import torch
from corelane.tensors import MismatchError, VersionLostError, publish, pull
from pairs import Pair
from weights import halfway

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def model() -> Any:
    layers = [
        torch.nn.Embedding(500, 64),
        torch.nn.BatchNorm1d(64),
        torch.nn.Linear(64, 500),
    ]
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers).to(DEVICE, torch.bfloat16)


class Torch(Pair):
    def check(self, theirs: Any, mine: Any) -> None:
        with publish(self.b, "w", theirs):
            pull(self.a, self.to_b, "w", into=mine).wait()
        for name, tensor in mine.items():
            self.assertTrue(torch.equal(tensor.float(), theirs[name].float()), name)

    def test_state_dicts_and_parameters_are_filled_in_place(self) -> None:
        self.check(model().state_dict(), model().state_dict())
        self.check(model().state_dict(), dict(model().state_dict(keep_vars=True)))
        self.check(dict(model().named_parameters()), dict(model().named_parameters()))

    def test_narrow_dtypes_arrive_in_any_layout_and_are_told_apart(self) -> None:
        dtypes = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.bool
        for dtype in dtypes:
            whole = torch.randn(300, 400, device=DEVICE).relu().to(dtype)
            theirs = {"turned": whole.t(), "stepped": whole[:, ::2], "rows": whole[7:9]}
            with torch.inference_mode():
                mine = {
                    k: torch.zeros(v.shape, device=DEVICE).to(dtype)
                    for k, v in theirs.items()
                }
            self.check(theirs, mine)
            self.check(mine, {k: torch.zeros_like(v) for k, v in theirs.items()})
        turned = torch.nn.Parameter(torch.zeros(400, 300, device=DEVICE).t())
        self.check({"x": torch.randn(300, 400, device=DEVICE)}, {"x": turned})
        publish(self.b, "w", {"x": torch.zeros(4, dtype=torch.bfloat16)})
        pulling = pull(self.a, self.to_b, "w", into={"x": torch.zeros(4).half()})
        self.assertRaisesRegex(
            MismatchError, "float16 here, and bfloat16", pulling.wait
        )

    def test_a_step_during_a_pull_fails_it(self) -> None:
        trained = model()
        optimiser = torch.optim.SGD(trained.parameters(), lr=1)
        trained(torch.arange(9, device=DEVICE)).sum().backward()
        publish(self.b, "w", trained.state_dict())
        with halfway(self.a) as arrived:
            pulling = pull(self.a, self.to_b, "w", into=model().state_dict())
            arrived.acquire()
            optimiser.step()
        self.assertRaisesRegex(VersionLostError, "changed a tensor", pulling.wait)

    def test_regions_last_as_long_as_their_tensors(self) -> None:
        theirs, mine = model(), model()
        self.check(theirs.state_dict(), mine.state_dict())
        entries = corelane.tensors._roles[self.a].station.registry._entries
        regions = {it[0].key for it in entries.values()}
        gc.collect()
        self.check(theirs.state_dict(), mine.state_dict())
        self.assertEqual({it[0].key for it in entries.values()}, regions)
        del mine
        self.eventually(lambda: gc.collect() >= 0 and not entries)


if __name__ == "__main__":
    Pair.path = sys.argv.pop(1)
    unittest.main(failfast=True)
