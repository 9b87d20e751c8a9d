"""Where a tensor's elements lie in memory, and which part of a whole tensor it is. Imports no framework."""

import operator
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._arrays import HOLDS_OBJECTS, check_tensor, is_immutable
from .._errors import InvalidInputError


class Span(NamedTuple):
    """The bytes from a tensor's lowest element to its highest."""

    address: int
    nbytes: int
    is_writable: bool
    is_on_gpu: bool
    gpu: int | None = None


class Layout(NamedTuple):
    """A tensor within a region. A publisher sends these as JSON."""

    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    region: int
    offset: int
    """Of the first element."""
    origin: tuple[int, ...]
    """The index of that element in the whole tensor."""
    reaches_end: tuple[bool, ...]
    """For each axis, whether the whole tensor ends where this one does."""


class Tensor(NamedTuple):
    array: Any
    owner: Any
    """The memory lives at least as long as this does."""
    span: Span
    layout: Layout
    stream: int | None
    """The CUDA stream that the array names as its own."""

    @property
    def is_torch(self) -> bool:
        return _is_torch(self.array)


def _is_torch(array: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def describe(
    arrays: Mapping[str, Any], slices: Mapping[str, Any] | None
) -> dict[str, Tensor]:
    """Numbers the regions from 0, in order. Tensors with one span, as tied ones have, share one."""
    if not isinstance(arrays, Mapping):
        raise InvalidInputError(
            f"tensors come as a dict, such as a state_dict, and not as a {type(arrays).__name__}"
        )
    slices = slices or {}
    if strays := slices.keys() - arrays.keys():
        raise InvalidInputError(f"there is a slice for {strays.pop()!r}, but no tensor")
    regions: dict[Span, int] = {}
    tensors = {}
    for name, array in arrays.items():
        try:
            if not isinstance(name, str):
                raise InvalidInputError("a name must be a string")
            tensors[name] = _describe(array, slices.get(name, ()), regions)
        except InvalidInputError as error:
            raise InvalidInputError(f"{name!r}: {error}") from None
    return tensors


def _describe(array: Any, index: Any, regions: dict[Span, int]) -> Tensor:
    gpu = stream = None
    if _is_torch(array):
        check_tensor(array)
        dtype, itemsize = str(array.dtype).removeprefix("torch."), array.element_size()
        shape = tuple(array.shape)
        strides = tuple([stride * itemsize for stride in array.stride()])
        address, is_read_only, owner = array.data_ptr(), False, array.untyped_storage()
        is_on_gpu, gpu = array.is_cuda, array.device.index
    else:
        if is_immutable(array):
            array.block_until_ready()
        interface = getattr(array, "__cuda_array_interface__", None)
        is_on_gpu = interface is not None
        if interface is None:
            owner = array = _as_numpy(array)
            interface = array.__array_interface__
            while isinstance(owner.base, np.ndarray):
                owner = owner.base
        else:
            owner, stream = array, interface.get("stream")
            if hasattr(array, "__dlpack_device__"):
                gpu = int(array.__dlpack_device__()[1])
        kind = getattr(array, "dtype", None)
        kind = kind if isinstance(kind, np.dtype) else np.dtype(interface["typestr"])
        if kind.hasobject:
            raise InvalidInputError(HOLDS_OBJECTS)
        dtype, itemsize, shape = str(kind), kind.itemsize, tuple(interface["shape"])
        strides = tuple(interface.get("strides") or _packed(shape, itemsize))
        address, is_read_only = interface["data"]
        is_read_only = is_read_only or is_immutable(array)

    below, nbytes = 0, itemsize
    for extent, stride in zip(shape, strides):
        below += (extent - 1) * max(-stride, 0)
        nbytes += (extent - 1) * abs(stride)
    if 0 in shape:
        span = Span(0, 0, True, False)
    else:
        span = Span(address - below, nbytes, not is_read_only, is_on_gpu, gpu)
    region = regions.setdefault(span, len(regions))
    layout = Layout(
        dtype, itemsize, shape, strides, region, below, *_place(shape, index)
    )
    return Tensor(array, owner, span, layout, stream)


def _as_numpy(array: Any) -> Any:
    """A view, and never a copy that could be written."""
    if isinstance(array, np.ma.MaskedArray):
        raise InvalidInputError("the array has a mask; pass its data and mask apart")
    if isinstance(array, np.generic) or is_immutable(array):
        view = np.asarray(array).view()
        view.flags.writeable = False
        return view
    if hasattr(array, "__array_interface__"):
        return np.asarray(array)
    if hasattr(array, "__dlpack__"):
        return np.from_dlpack(array)
    try:
        return np.asarray(memoryview(array))
    except (TypeError, ValueError):
        raise InvalidInputError(f"a {type(array).__name__} is not an array") from None


def _packed(shape: tuple[int, ...], itemsize: int) -> list[int]:
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= extent
    return strides[::-1]


def _place(
    shape: tuple[int, ...], index: Any
) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    """The origin of `whole[index]`, and the axes on which it reaches the end."""
    given = list(index) if isinstance(index, tuple) else [index]
    if not given:
        return (0,) * len(shape), (True,) * len(shape)
    gap = next((at for at, it in enumerate(given) if it is ...), len(given))
    before, after = given[:gap], given[gap + 1 :]
    axes = before + [slice(None)] * (len(shape) - len(before) - len(after)) + after
    origin = []
    for axis, extent in zip(axes, shape):
        if not isinstance(axis, slice) or axis.step not in (None, 1):
            break
        start = 0 if axis.start is None else operator.index(axis.start)
        if start < 0 or axis.stop is not None and axis.stop - start != extent:
            break
        origin.append(start)
    if len(origin) != len(axes):
        raise InvalidInputError(
            f"{index} is no slice of the shape {shape}; give start:stop for each axis, counted "
            "from 0 and with no step"
        )
    return tuple(origin), tuple(axis.stop is None for axis in axes)


def check_writable(name: str, tensor: Tensor) -> None:
    if not tensor.span.is_writable:
        raise InvalidInputError(f"{name!r} is read-only")
    layout = tensor.layout
    reach = layout.itemsize
    for stride, extent in sorted(zip(map(abs, layout.strides), layout.shape)):
        if extent > 1 and stride < reach and tensor.span.nbytes:
            raise InvalidInputError(f"the elements of {name!r} overlap; clone it")
        reach += (extent - 1) * stride


def read_layout(fields: Any) -> Layout:
    """From a peer's JSON. Raises ValueError or TypeError unless it is well formed."""
    dtype, itemsize, shape, strides, region, offset, origin, reaches_end = fields
    numbers = [itemsize, region, offset, *shape, *origin]
    if (
        not len(shape) == len(strides) == len(origin)
        or any(type(it) is not int or abs(it) >> 48 for it in numbers + strides)
        or min(numbers) < 0
    ):
        raise ValueError(f"{fields} is not a layout")
    return Layout(
        dtype,
        itemsize,
        (*shape,),
        (*strides,),
        region,
        offset,
        (*origin,),
        (*reaches_end,),
    )
