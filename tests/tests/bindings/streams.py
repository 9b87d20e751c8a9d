"""GPU work follows the caller's stream. The stand-in for CUDA runs kernels late, and these stand-ins
for PyTorch and CuPy have only a current stream each. real_gpu.py has the real ones."""

import ctypes
import sys
import unittest
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import corelane
from cuda_tensor import CudaTensor
from pairs import Pair

SIZE = 1 << 16
cuda = ctypes.CDLL("libcuda.so.1")


def new_stream() -> int:
    stream = ctypes.c_void_p()
    assert cuda.cuStreamCreate(ctypes.byref(stream), 1) == 0 and stream.value
    return stream.value


def synchronize(stream: int) -> None:
    """The stand-in allows this only in the relaxed capture mode, which Corelane must ask for too."""
    mode = ctypes.c_uint(2)
    assert cuda.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)) == 0
    assert cuda.cuStreamSynchronize(ctypes.c_void_p(stream)) == 0
    assert cuda.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)) == 0


@contextmanager
def slow_fill(tensor: CudaTensor, byte: int, stream: int) -> Iterator[None]:
    """A kernel that cannot end before the block does."""
    handle, start = ctypes.c_void_p(stream), ctypes.c_uint64(tensor.address)
    assert cuda.standInStall(handle) == 0
    assert cuda.cuMemsetD8Async(start, byte, ctypes.c_size_t(SIZE), handle) == 0
    try:
        yield
    finally:
        assert cuda.standInResume(handle) == 0


def frameworks(torch: int | None = None, cupy: int | None = None) -> None:
    """Makes these the current streams."""
    of_torch = SimpleNamespace(
        is_initialized=lambda: torch is not None,
        current_stream=lambda _: SimpleNamespace(cuda_stream=torch),
    )
    of_cupy = SimpleNamespace(get_current_stream=lambda _: SimpleNamespace(ptr=cupy))
    modules = {"torch": SimpleNamespace(cuda=of_torch, Tensor=())}
    if cupy is not None:
        modules["cupy"] = SimpleNamespace(cuda=of_cupy)
    sys.modules.pop("cupy", None)
    sys.modules.update(modules)  # type: ignore[arg-type]


class Interface:
    def __init__(self, tensor: CudaTensor, stream: int | None) -> None:
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (SIZE // 8, 2),
            "strides": (8, 4),
            "typestr": "<f4",
            "data": (tensor.address, False),
            "stream": stream,
        }


class Streams(Pair):
    def setUp(self) -> None:
        super().setUp()
        self.tensor, self.host = CudaTensor(bytes(SIZE)), self.b.alloc(SIZE)
        self.side, self.to_a = new_stream(), self.b.peer(self.a.address)
        frameworks()
        self.a.flush(self.to_b).wait()

    def is_held(self, operation: corelane.Operation[Any]) -> None:
        self.assertRaises(corelane.TimedOutError, operation.wait, timeout=0.05)

    def test_a_write_sends_what_the_current_stream_computes(self) -> None:
        region, side = self.a.register(self.tensor), self.side
        choices: list[tuple[int, dict[str, int], Any]] = [
            (0, {}, None),
            (0, {"torch": 0}, None),
            (side, {"torch": side}, None),
            (side, {"cupy": side}, None),
            (side, {"torch": 0, "cupy": side}, None),
            (side, {"torch": 0}, side),
            (side, {}, SimpleNamespace(cuda_stream=side)),
            (side, {}, SimpleNamespace(ptr=side)),
            (side, {}, SimpleNamespace(__cuda_stream__=lambda: (0, side))),
        ]
        for byte, (busy, current, named) in enumerate(choices, 1):
            frameworks(**current)
            with slow_fill(self.tensor, byte, busy):
                writing = self.a.write(self.to_b, region, self.host.key, stream=named)
                self.is_held(writing)
            writing.wait()
            self.assertEqual(set(memoryview(self.host)), {byte})

    def test_a_pending_kernel_does_not_wipe_what_arrives(self) -> None:
        region = self.a.register(self.tensor)
        memoryview(self.host)[:] = b"\7" * SIZE
        frameworks(torch=self.side)
        for receives in (False, True):
            with slow_fill(self.tensor, 0, self.side):
                arriving: corelane.Operation[Any]
                if receives:
                    sending = self.b.send(self.to_a, self.host)
                    arriving = self.a.recv(into=region)
                else:
                    arriving = self.a.read(self.to_b, region, self.host.key)
                self.is_held(arriving)
            arriving.wait()
            synchronize(self.side)
            self.assertEqual(set(self.tensor.contents()), {7})
        sending.wait()

    def test_peers_wait_for_the_stream_of_a_registration(self) -> None:
        for byte, (current, array) in enumerate(
            [(self.side, self.tensor), (0, Interface(self.tensor, self.side))], 1
        ):
            frameworks(torch=current)
            with slow_fill(self.tensor, byte, self.side):
                region = self.a.register(array)  # type: ignore[arg-type]
                reading = self.b.read(self.to_a, self.host, region.key)
                self.is_held(reading)
            reading.wait()
            self.assertEqual(set(memoryview(self.host)), {byte})

    def test_word_that_memory_is_ready_waits_on_any_lane(self) -> None:
        lane = self.a.open_lane()
        peer, region = lane.peer(self.b.address), self.a.register(self.tensor)
        lane.flush(peer).wait()
        for byte, stream in ((1, 0), (2, self.side)):
            frameworks(torch=stream or None)
            with slow_fill(self.tensor, byte, stream):
                sending, hearing = lane.send(peer, b"ready"), self.b.recv()
                self.is_held(hearing)
            hearing.wait()
            self.b.read(self.to_a, self.host, region.key).wait()
            self.assertEqual(set(memoryview(self.host)), {byte})
            sending.wait()

    def test_tensors_are_offered_and_filled_after_the_current_stream(self) -> None:
        sink = CudaTensor(bytes(SIZE))
        theirs, mine = ({"x": Interface(it, None)} for it in (self.tensor, sink))
        frameworks(torch=self.side)
        # From the second round on, the memory is registered already.
        for byte in (1, 2, 3):
            with slow_fill(sink if byte == 3 else self.tensor, byte, self.side):
                here, there = (None, False) if byte == 3 else (False, None)
                corelane.tensors.publish(self.a, "w", theirs, stream=there)
                pulling = corelane.tensors.pull(
                    self.b, self.to_a, "w", mine, stream=here
                )
                self.assertRaises(corelane.TimedOutError, pulling.wait, timeout=0.05)
            pulling.wait()
            synchronize(self.side)
            self.assertEqual(set(sink.contents()), {min(byte, 2)})

    def test_false_waits_for_no_stream(self) -> None:
        frameworks(torch=self.side)
        with slow_fill(self.tensor, 1, self.side):
            region = self.a.register(self.tensor, stream=False)
            self.a.write(self.to_b, region, self.host.key, stream=False).wait()
            self.b.read(self.to_a, self.host, region.key).wait()
        for wrong in (True, -1, "default"):
            self.assertRaisesRegex(ValueError, "stream", self.a.recv, stream=wrong)

    def test_a_dlpack_producer_is_told_the_stream(self) -> None:
        export = mock.Mock(side_effect=lambda **_: self.tensor.__dlpack__())
        array: Any = SimpleNamespace(
            __dlpack__=export, __dlpack_device__=lambda: (2, 0)
        )
        for current, told in ((None, 1), (0, 1), (self.side, self.side)):
            frameworks(torch=current)
            self.a.register(array).close()
            self.assertEqual(export.call_args.kwargs["stream"], told)


if __name__ == "__main__":
    Pair.path = sys.argv.pop(1)
    unittest.main(failfast=True)
