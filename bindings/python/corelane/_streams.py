"""Finds the caller's current CUDA stream, in whichever of PyTorch and CuPy the program has imported."""

import sys
from collections.abc import Callable
from typing import Any

from ._errors import InvalidInputError

# CUDA's handle for the legacy default stream, which it also calls 0.
LEGACY = 1


def handle(stream: Any) -> int:
    """The `cudaStream_t` of a stream that the caller has named."""
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        stream = (protocol() if callable(protocol) else protocol)[1]
    else:
        stream = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(stream) is not int or not 0 <= stream < 1 << 64:
        raise InvalidInputError(
            f"stream is a CUDA stream or its handle, or False for none; not {stream!r}"
        )
    return stream


def _of_torch(device: int | None) -> int | None:
    torch = sys.modules.get("torch")
    # Asking any earlier would make a context.
    if torch and hasattr(torch, "cuda") and torch.cuda.is_initialized():
        return int(torch.cuda.current_stream(device).cuda_stream)
    return None


def _of_cupy(device: int | None) -> int | None:
    cupy = sys.modules.get("cupy")
    if cupy and hasattr(cupy, "cuda"):
        return int(cupy.cuda.get_current_stream(-1 if device is None else device).ptr)
    return None


class Source:
    """Tells which stream works on one GPU array."""

    def __init__(self, array: Any) -> None:
        self.device: int | None = None
        if hasattr(array, "__dlpack_device__"):
            self.device = int(array.__dlpack_device__()[1])
        self.frameworks: list[Callable[[int | None], int | None]]
        self.frameworks = [_of_torch, _of_cupy]
        if isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ())):
            self.frameworks.reverse()

    def current(self) -> int | None:
        return _current(self.frameworks, self.device)

    def first(self, array: Any) -> int | None:
        """The stream that made the array, which its interface may name."""
        try:
            named = array.__cuda_array_interface__.get("stream")
        except Exception:  # noqa: BLE001 - each framework refuses in a way of its own
            named = None
        return self.current() if named is None else int(named)


def _current(
    frameworks: list[Callable[[int | None], int | None]], device: int | None
) -> int | None:
    """A stream that the program has chosen goes before another framework's default one."""
    found = None
    for framework in frameworks:
        stream = framework(device)
        if stream is not None and stream > LEGACY:
            return stream
        found = stream if found is None else found
    return found


class Sources:
    """The same for posts that name none of a client's GPU memory, but may tell a peer to read it."""

    def __init__(self) -> None:
        self.by_device: dict[int | None, Source] = {}

    def add(self, array: Any) -> Source:
        source = Source(array)
        self.by_device = {**self.by_device, source.device: source}
        return source

    def current(self) -> int:
        first, *others = self.by_device.values()
        # With memory on several GPUs, the framework's current one is meant.
        return _current(first.frameworks, None if others else first.device) or LEGACY
