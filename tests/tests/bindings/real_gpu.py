"""Real PyTorch, CuPy and JAX: their arrays, and their streams. Whatever is missing is skipped.

usage: python real_gpu.py [direct|tcp] [unittest's arguments]
"""

import importlib
import os
import subprocess
import sys
import unittest
from typing import Any

import corelane
import numpy as np
from pairs import PATHS, Pair

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
SIZE = 4 << 20
# Of the GPU's clock: about half a second.
CYCLES = 1_000_000_000


def need(name: str, gpu: bool = True) -> Any:
    try:
        module = importlib.import_module(name)
    except ImportError:
        raise unittest.SkipTest(f"{name} is not installed") from None
    if gpu and not (
        module.default_backend() == "gpu"
        if name == "jax"
        else module.cuda.is_available()
    ):
        raise unittest.SkipTest(f"{name} has no GPU")
    return module


class Framework(Pair):
    def setUp(self) -> None:
        super().setUp()
        self.host = self.b.alloc(SIZE)
        self.bytes = np.frombuffer(memoryview(self.host), np.uint8)
        self.to_a = self.b.peer(self.a.address)
        self.a.flush(self.to_b).wait()

    def pulled(self, array: Any) -> bytes:
        """What a peer reads from the array."""
        with self.a.register(array) as region:
            pages = [(0, 0, region.nbytes)]
            self.b.read(self.to_a, self.host, region.key, pages).wait()
            return self.bytes[: region.nbytes].tobytes()

    def check_stream(self, array: Any, slow_fill: Any, is_idle: Any, get: Any) -> None:
        """`slow_fill` queues half a second of work on the current stream, and then a fill."""
        # The first uses load kernels and make buffers, which waits for the whole GPU.
        slow_fill(0)
        with self.a.register(array) as region:
            self.a.write(self.to_b, region, self.host.key).wait()

            slow_fill(1)
            writing = self.a.write(self.to_b, region, self.host.key)
            self.assertFalse(is_idle(), "the post blocked")
            writing.wait()
            self.assertTrue((self.bytes == 1).all(), "a write sent stale bytes")

            self.bytes[:] = 7
            slow_fill(0)
            self.a.read(self.to_b, region, self.host.key).wait()
            self.assertTrue((get() == 7).all(), "a kernel wiped what was read")

            slow_fill(2)
            sending = self.a.send(self.to_b, b"ready")
            self.b.recv().wait()
            self.b.read(self.to_a, self.host, region.key).wait()
            self.assertTrue((self.bytes == 2).all(), "a message overtook a kernel")
            sending.wait()

            slow_fill(3)
            self.a.write(self.to_b, region, self.host.key, stream=False).wait()
            self.assertTrue((self.bytes == 2).all(), "stream=False waited")
            get()

            slow_fill(4)
            with self.a.register(array) as again:
                self.assertFalse(is_idle(), "the registration blocked")
                self.b.read(self.to_a, self.host, again.key).wait()
                self.assertTrue((self.bytes == 4).all(), "a peer read stale bytes")


class Torch(Framework):
    def check_tensors(self, torch: Any, device: str) -> None:
        for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool):
            tensor = torch.randn(4, 64, device=device).to(dtype)[1:]
            expected = tensor.view(torch.uint8).cpu().numpy().tobytes()
            self.assertEqual(self.pulled(tensor), expected, dtype)
        weight = torch.nn.Linear(8, 8, device=device).weight
        self.assertEqual(self.pulled(weight), weight.detach().cpu().numpy().tobytes())
        conjugate = torch.ones(2, dtype=torch.complex64, device=device).conj()
        sparse, meta = weight.detach().to_sparse(), weight.to("meta")
        for unfit in (weight.T, weight[:, ::2], conjugate, sparse, meta):
            self.assertRaises(corelane.InvalidInputError, self.a.register, unfit)
        numbers = torch.tensor([1, 0], device=device)
        table = torch.tensor(corelane.page_list(numbers, [0, 1], 128), device=device)
        self.bytes[:256] = np.arange(256)
        with self.a.register(weight) as region:
            self.a.read(self.to_b, region, self.host.key, table).wait()
        self.assertEqual(weight.detach().view(torch.uint8).flatten()[0].item(), 128)

    def test_tensors_on_the_cpu(self) -> None:
        self.check_tensors(need("torch", gpu=False), "cpu")

    def test_tensors_on_each_gpu(self) -> None:
        torch = need("torch")
        for index in range(torch.cuda.device_count()):
            self.check_tensors(torch, f"cuda:{index}")

    def test_default_and_side_streams(self) -> None:
        torch = need("torch")
        tensor = torch.zeros(SIZE, dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()

        def slow_fill(byte: int) -> None:
            torch.cuda._sleep(CYCLES)
            tensor.fill_(byte)

        for stream in (torch.cuda.default_stream(), side := torch.cuda.Stream()):
            with self.subTest(stream=stream), torch.cuda.stream(stream):
                self.check_stream(tensor, slow_fill, stream.query, tensor.cpu)
        with self.a.register(tensor) as region:
            with torch.cuda.stream(side):
                slow_fill(9)
            self.a.write(self.to_b, region, self.host.key, stream=side).wait()
            self.assertTrue((self.bytes == 9).all())

    def test_another_process_shares_plain_and_expandable_memory(self) -> None:
        torch = need("torch")
        owner = """
import corelane, sys, torch
client = corelane.attach()
tensor = torch.arange(16 << 20, dtype=torch.int32, device="cuda")
region, reader = client.register(tensor), client.peer(sys.argv[1])
client.send(reader, bytes(region.key)).wait()
client.recv().wait()
assert (tensor == 5).all()
"""
        client = self.attach()
        tensor = torch.zeros(16 << 20, dtype=torch.int32, device="cuda")
        for expandable in (False, True):
            setting = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
            command = [sys.executable, "-c", owner, client.address]
            with (
                self.subTest(expandable=expandable),
                subprocess.Popen(command, env=os.environ | setting) as process,
                client.register(tensor) as region,
            ):
                hello = client.recv().wait()
                key = corelane.Key(hello.data)
                client.read(hello.peer, region, key).wait()
                self.assertTrue((tensor.cpu() == torch.arange(16 << 20)).all())
                tensor.fill_(5)
                client.write(hello.peer, region, key).wait()
                client.send(hello.peer, b"").wait()
                self.assertEqual(process.wait(), 0)

    def test_naming_a_gpu_leaves_cuda_to_forked_children(self) -> None:
        need("torch")
        script = """
import corelane, ctypes, os
client = corelane.attach(gpu="0")
if os.fork() == 0:
    os._exit(ctypes.CDLL("libcuda.so.1").cuInit(0))
assert os.wait()[1] == 0
"""
        subprocess.run([sys.executable, "-c", script], check=True)

    def test_nothing_is_imported_and_no_context_is_made(self) -> None:
        need("torch")
        script = """
import corelane, sys
client = corelane.attach()
client.register(bytearray(8))
assert not {"torch", "cupy", "jax"} & set(sys.modules)
import torch
client.recv(into=client.register(torch.zeros(8)))
assert not torch.cuda.is_initialized() and not torch._C._cuda_hasPrimaryContext(0)
"""
        subprocess.run([sys.executable, "-c", script], check=True)


class CuPy(Framework):
    def test_arrays(self) -> None:
        cupy = need("cupy")
        array = cupy.arange(256, dtype="f2").reshape(4, 64)
        self.assertEqual(self.pulled(array[1:]), array[1:].get().tobytes())
        self.assertRaisesRegex(ValueError, "contiguous", self.a.register, array.T)
        self.assertRaisesRegex(ValueError, "registered", self.a.send, self.to_b, array)

        class OnlyInterface:
            __cuda_array_interface__ = array.__cuda_array_interface__

        self.assertEqual(self.pulled(OnlyInterface()), array.get().tobytes())

    def test_default_and_side_streams(self) -> None:
        cupy = need("cupy")
        array = cupy.zeros(SIZE, "u1")
        cupy.cuda.Device().synchronize()
        loop = f"for (long long began = clock64(); clock64() - began < {CYCLES};);"
        spin = cupy.RawKernel(f'extern "C" __global__ void spin() {{ {loop} }}', "spin")

        def slow_fill(byte: int) -> None:
            spin((1,), (1,), ())
            array.fill(byte)

        def is_idle() -> bool:
            return bool(cupy.cuda.get_current_stream().done)

        for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)):
            with self.subTest(stream=stream), stream:
                self.check_stream(array, slow_fill, is_idle, array.get)


class Jax(Framework):
    def check_arrays(self, jax: Any) -> None:
        for dtype in ("float32", "bfloat16"):
            array = jax.numpy.arange(256, dtype=dtype).reshape(4, 64)
            self.assertEqual(self.pulled(array), np.asarray(array).tobytes())
            self.assertEqual(self.a.register(array).key.rights, "r")

    def test_arrays_on_the_cpu(self) -> None:
        jax = need("jax", gpu=False)
        with jax.default_device(jax.devices("cpu")[0]):
            self.check_arrays(jax)

    def test_arrays_on_a_gpu(self) -> None:
        self.check_arrays(need("jax"))

    def test_a_peer_reads_a_value_that_was_still_being_computed(self) -> None:
        jax = need("jax")

        def compute(seed: Any) -> Any:
            grid = jax.numpy.full((8192, 8192), seed)
            for _ in range(40):
                grid = jax.numpy.tanh(grid @ grid)
            return grid[:64] * seed

        compiled = jax.jit(compute)
        for seed in (1.0, 2.0, 3.0):
            array = compiled(seed)
            self.assertTrue(self.pulled(array) == np.asarray(array).tobytes())


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in PATHS:
        Pair.path = sys.argv.pop(1)
    unittest.main(verbosity=2)
