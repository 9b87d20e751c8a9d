"""Finds the bytes of arrays that do not give them through the buffer protocol. Imports no framework."""

import math
import re
import sys
from typing import Any, NamedTuple

from ._errors import InvalidInputError

NOT_CONTIGUOUS = (
    "the memory is not contiguous; use numpy.ascontiguousarray or Tensor.contiguous, or register "
    "the whole array and give a page list"
)
HOLDS_OBJECTS = (
    "the array holds objects or pointers, which mean nothing to another process; serialise it, or "
    "use a plain dtype"
)


class Extent(NamedTuple):
    address: int
    nbytes: int
    is_writable: bool
    is_on_gpu: bool
    holder: object
    """Keeps the bytes where they are."""


def locate(array: Any) -> Extent | None:
    """None if DLPack is the only way, or the better one."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return _locate_tensor(array)
    if is_immutable(array):
        # JAX waits for an array's value only in DLPack.
        return None
    for name in ("__cuda_array_interface__", "__array_interface__"):
        interface = getattr(array, name, None)
        if interface and isinstance(interface.get("data"), tuple):
            return _read_interface(array, interface, name.startswith("__cuda"))
    return None


def is_immutable(array: Any) -> bool:
    """JAX's arrays are, though their DLPack capsules do not say so."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(array, jax.Array)


def check_tensor(tensor: Any) -> None:
    """Refuses a tensor of PyTorch's whose values are not simply its bytes."""
    torch, kind = sys.modules["torch"], tensor.device.type
    if kind not in ("cpu", "cuda") or kind == "cuda" and torch.version.hip:
        raise InvalidInputError(
            f"the tensor is on {tensor.device}, not on a CPU or a CUDA GPU"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise InvalidInputError(
            "the tensor is a conjugate or negative view; use resolve_conj or resolve_neg"
        )
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    if not is_dense or tensor.is_nested or tensor.numel() and not tensor.data_ptr():
        raise InvalidInputError(
            "the tensor is sparse, quantized, nested or distributed; pass its plain parts"
        )


def _locate_tensor(tensor: Any) -> Extent:
    """PyTorch's DLPack refuses parameters, and tensors on any GPU but the current one."""
    check_tensor(tensor)
    if not tensor.is_contiguous():
        raise InvalidInputError(NOT_CONTIGUOUS)
    nbytes = tensor.numel() * tensor.element_size()
    # The storage and not the tensor, which `tensor.data = …` can point elsewhere.
    storage = tensor.untyped_storage()
    return Extent(tensor.data_ptr(), nbytes, True, tensor.is_cuda, storage)


def _read_interface(array: Any, interface: dict[str, Any], is_on_gpu: bool) -> Extent:
    plain = re.fullmatch(r"[<>|=]([biufcmMSUV])(\d+)(\[.*\])?", interface["typestr"])
    if not plain or getattr(getattr(array, "dtype", None), "hasobject", False):
        raise InvalidInputError(HOLDS_OBJECTS)
    if interface.get("mask") is not None:
        raise InvalidInputError("the array has a mask; pass its data and mask apart")
    item_size = int(plain[2]) * (4 if plain[1] == "U" else 1)
    shape, packed = interface["shape"], item_size
    nbytes = math.prod(shape) * item_size
    for extent, stride in zip(
        reversed(shape), reversed(interface.get("strides") or ())
    ):
        if nbytes and extent != 1 and stride != packed:
            raise InvalidInputError(NOT_CONTIGUOUS)
        packed *= extent
    address, is_read_only = interface["data"]
    return Extent(address, nbytes, not is_read_only, is_on_gpu, array)
