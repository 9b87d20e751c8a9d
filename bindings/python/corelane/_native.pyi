from collections.abc import Callable, Coroutine, Generator, Sequence
from os import PathLike
from types import GenericAlias, TracebackType
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, final

from numpy.typing import ArrayLike
from typing_extensions import Buffer, Self, disjoint_base

__all__ = [
    "Client",
    "Flights",
    "Key",
    "Lane",
    "Message",
    "Operation",
    "Peer",
    "Region",
    "Strided",
    "__version__",
    "attach",
    "main",
    "stat",
]

_Result_co = TypeVar("_Result_co", covariant=True)

class _Tensor(Protocol):
    def __dlpack__(self) -> object: ...

class _CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...

_Memory: TypeAlias = Buffer | _Tensor | _CudaArray
_Pages: TypeAlias = ArrayLike | _Tensor | Strided
# A stream of PyTorch's or CuPy's, anything with __cuda_stream__, a handle, or False.
_Stream: TypeAlias = object
_ThreadMode: TypeAlias = Literal["single", "serialized", "multi"]

__version__: str

def attach(
    name: str | None = None,
    *,
    namespace: str | None = None,
    thread_mode: _ThreadMode | int = ...,
    engine: Literal["auto", "daemon", "embedded"] = "auto",
    socket: str | PathLike[str] | None = None,
    config_file: str | PathLike[str] | None = None,
    settings: dict[str, Any] | None = None,
    gpu: str | int | None = None,
    direct: bool = True,
    idle: Literal["adaptive", "spin", "sleep"] = "adaptive",
    timeout: float = 30.0,
    depth: int = 1024,
) -> Client: ...
def stat() -> dict[str, Any]: ...
def main(arguments: list[str]) -> int: ...

@final
class Key:
    def __new__(cls, data: bytes) -> Self: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def rights(self) -> str: ...
    def __bytes__(self) -> bytes: ...

@disjoint_base
class Region:
    @property
    def key(self) -> Key: ...
    @property
    def nbytes(self) -> int: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_details: object) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Strided:
    def __new__(
        cls,
        local: int,
        remote: int,
        nbytes: int,
        count: int,
        *,
        local_stride: int | None = None,
        remote_stride: int | None = None,
    ) -> Self: ...

@final
class Peer:
    @property
    def address(self) -> str: ...
    @property
    def transport(self) -> str | None: ...

@final
class Message:
    @property
    def peer(self) -> Peer: ...
    @property
    def tag(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def data(self) -> bytes: ...

@final
class Operation(Coroutine[Any, Any, _Result_co]):
    def wait(self, timeout: float | None = None) -> _Result_co: ...
    def done(self) -> bool: ...
    def cancel(self) -> None: ...
    def send(self, value: Any, /) -> Any: ...
    def throw(
        self,
        exception: type[BaseException] | BaseException,
        value: object = None,
        traceback: TracebackType | None = None,
        /,
    ) -> Any: ...
    def close(self) -> None: ...
    @property
    def _is_awaited(self) -> bool: ...
    def __await__(self) -> Generator[Any, None, _Result_co]: ...
    def __class_getitem__(cls, result: Any, /) -> GenericAlias: ...

@disjoint_base
class Lane:
    @property
    def address(self) -> str: ...
    @property
    def thread_mode(self) -> _ThreadMode: ...
    def peer(self, address: str) -> Peer: ...
    def send(
        self,
        peer: Peer,
        data: _Memory,
        *,
        tag: int = 0,
        timeout: float | None = None,
        stream: _Stream = None,
    ) -> Operation[None]: ...
    def recv(
        self,
        peer: Peer | None = None,
        *,
        tag: int | None = None,
        mask: int | None = None,
        into: _Memory | None = None,
        timeout: float | None = None,
        stream: _Stream = None,
    ) -> Operation[Message]: ...
    def discard(
        self,
        peer: Peer | None = None,
        *,
        tag: int | None = None,
        mask: int | None = None,
        timeout: float | None = None,
    ) -> Operation[None]: ...
    def read(
        self,
        peer: Peer,
        local: Region | Sequence[Region],
        key: Key | Sequence[Key],
        pages: _Pages | Sequence[_Pages | None] | None = None,
        *,
        notify: tuple[int, _Memory] | None = None,
        timeout: float | None = None,
        stream: _Stream = None,
    ) -> Operation[None]: ...
    def write(
        self,
        peer: Peer,
        local: Region | Sequence[Region],
        key: Key | Sequence[Key],
        pages: _Pages | Sequence[_Pages | None] | None = None,
        *,
        notify: tuple[int, _Memory] | None = None,
        timeout: float | None = None,
        stream: _Stream = None,
    ) -> Operation[None]: ...
    def fetch_add(
        self,
        peer: Peer,
        key: Key,
        offset: int,
        addend: int,
        *,
        timeout: float | None = None,
        stream: _Stream = None,
    ) -> Operation[int]: ...
    def compare_swap(
        self,
        peer: Peer,
        key: Key,
        offset: int,
        expected: int,
        new: int,
        *,
        timeout: float | None = None,
        stream: _Stream = None,
    ) -> Operation[int]: ...
    def flush(
        self,
        peer: Peer,
        *,
        timeout: float | None = None,
        stream: _Stream = None,
    ) -> Operation[None]: ...
    def _follow(self, region: Region, stream: _Stream) -> Operation[None]: ...
    @property
    def _timeout(self) -> float: ...
    def _at_close(self, callback: Callable[[], None]) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_details: object) -> None: ...

@final
class Client(Lane):
    @property
    def name(self) -> str: ...
    @property
    def embedded(self) -> bool: ...
    def alloc(
        self, nbytes: int, *, rights: str = "rwa", atomic_nic: str | None = None
    ) -> Region: ...
    def register(
        self,
        memory: _Memory,
        *,
        rights: str | None = None,
        atomic_nic: str | None = None,
        stream: _Stream = None,
    ) -> Region: ...
    def open_lane(self, thread_mode: _ThreadMode | int = ...) -> Lane: ...
    def _attach_beside(self, namespace: str, name: str) -> Client: ...

@final
class Flights:
    def close(self) -> None: ...
    def stop(self, id: int) -> None: ...
    def put_back(self) -> None: ...
    def watch(self) -> list[int]: ...
    def unwatch(self) -> None: ...
    def look(self) -> tuple[list[int], bool]: ...
