"""Registers tensors once, however often they are published or filled, and keeps none alive for that."""

import logging
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

from .._errors import ClosedError, EngineLostError, Error, TimedOutError
from .._native import Client, Operation, Region
from ._layout import Span, Tensor

# Half of what an engine allows a client by default.
MOST_REGIONS = 32_768

# Whether pulls fill the memory, the id of its owner, and its bytes.
_Key = tuple[bool, int, Span]


class _Bytes:
    """A span, as an array that does not hold its memory."""

    def __init__(self, span: Span) -> None:
        name = "__cuda_array_interface__" if span.is_on_gpu else "__array_interface__"
        data = (span.address, not span.is_writable)
        interface = {
            "version": 3,
            "shape": (span.nbytes,),
            "typestr": "|u1",
            "data": data,
        }
        setattr(self, name, interface)
        if span.is_on_gpu and (gpu := span.gpu) is not None:
            self.__dlpack_device__ = lambda: (2, gpu)


class _Holder:
    """Stands for an owner that cannot be referred to weakly."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner


class Lease:
    """The regions of some tensors, by their numbers. It keeps the tensors' memory alive."""

    def __init__(self) -> None:
        self.regions: list[Region] = []
        self.keys: list[_Key] = []
        self.owners: list[Any] = []
        self.gpu_work: list[Operation[None]] = []
        """These end when the kernels have that came before the lease."""


class Registry:
    def __init__(self, client: Client) -> None:
        self._client = client
        # The least recently used come first.
        self._entries: dict[_Key, tuple[Region, weakref.ref[Any]]] = {}
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._lock = threading.Lock()

    def lease(self, tensors: Iterable[Tensor], fills: bool, stream: object) -> Lease:
        lease = Lease()
        streams: dict[tuple[int | None, int | None], Region] = {}
        with self._lock:
            self._leases.add(lease)
            for tensor in tensors:
                if tensor.layout.region == len(lease.regions):
                    self._add(lease, tensor.owner, tensor.span, fills)
                if tensor.span.is_on_gpu:
                    region = lease.regions[tensor.layout.region]
                    streams[tensor.span.gpu, tensor.stream] = region
            self._trim()
        for (_, own), region in streams.items():
            named = own if stream is None else stream
            lease.gpu_work.append(self._client._follow(region, named))
        return lease

    def add_buffer(self, lease: Lease, buffer: Any) -> None:
        span = Span(buffer.ctypes.data, buffer.nbytes, True, False)
        with self._lock:
            self._add(lease, buffer, span, fills=True)

    def revoke(self, lease: Lease) -> None:
        """Afterwards no peer can read the memory."""
        for key, region in zip(lease.keys, lease.regions):
            self._entries.pop(key, None)
            with suppress(EngineLostError, ClosedError):
                region.close()

    def _add(self, lease: Lease, owner: Any, span: Span, fills: bool) -> None:
        if not type(owner).__weakrefoffset__:
            owner = _Holder(owner)
        key = (fills, id(owner), span)
        entry = self._entries.pop(key, None)
        if entry is None:
            memory: Any = _Bytes(span)
            region = self._client.register(memory, rights="r", stream=False)
            # Python calls this before it frees the owner's memory.
            entry = region, weakref.ref(owner, lambda _: self._close(key))
        self._entries[key] = entry
        lease.regions.append(entry[0])
        lease.keys.append(key)
        lease.owners.append(owner)

    def _trim(self) -> None:
        if (excess := len(self._entries) - MOST_REGIONS) > 0:
            used = {key for lease in self._leases for key in lease.keys}
            idle = (key for key in list(self._entries) if key not in used)
            for key in islice(idle, excess):
                self._close(key)

    def _close(self, key: _Key) -> None:
        """Takes no lock, as the collector may call it anywhere."""
        if entry := self._entries.pop(key, None):
            try:
                entry[0].close()
            except TimedOutError as error:
                logging.getLogger("corelane").warning("a tensor was freed: %s", error)
            except Error:
                # The client is closed, or is the parent's of this forked process.
                pass
