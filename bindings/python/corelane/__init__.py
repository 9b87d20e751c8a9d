"""Corelane: messages and one-sided transfers over shared memory, RDMA or TCP.

`attach` gives a `Client`. Each of its operations returns an `Operation`, to `wait` for or `await`.
"""

import importlib
from typing import TYPE_CHECKING

from ._errors import (
    BadKeyError,
    CancelledError,
    ClosedError,
    ConfigError,
    DeniedError,
    EngineLostError,
    Error,
    ForkedError,
    InaccessibleError,
    InvalidInputError,
    MisalignedError,
    NoEngineError,
    OutOfBoundsError,
    PeerLostError,
    RefusedError,
    ResourceError,
    StoreFullError,
    ThreadModeError,
    TimedOutError,
    TransportError,
    TruncatedError,
    UnreachableError,
    UnsupportedError,
    WouldBlockError,
)
from ._native import (
    Client,
    Key,
    Lane,
    Message,
    Operation,
    Peer,
    Region,
    Strided,
    __version__,
    attach,
    stat,
)
from ._pages import page_list

if TYPE_CHECKING:
    from . import tensors
else:

    def __getattr__(name: str) -> object:
        """Spares programs that do not use `tensors` its imports."""
        if name != "tensors":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(".tensors", __name__)


__all__ = [
    "BadKeyError",
    "CancelledError",
    "Client",
    "ClosedError",
    "ConfigError",
    "DeniedError",
    "EngineLostError",
    "Error",
    "ForkedError",
    "InaccessibleError",
    "InvalidInputError",
    "Key",
    "Lane",
    "Message",
    "MisalignedError",
    "NoEngineError",
    "Operation",
    "OutOfBoundsError",
    "Peer",
    "PeerLostError",
    "RefusedError",
    "Region",
    "ResourceError",
    "StoreFullError",
    "Strided",
    "ThreadModeError",
    "TimedOutError",
    "TransportError",
    "TruncatedError",
    "UnreachableError",
    "UnsupportedError",
    "WouldBlockError",
    "__version__",
    "attach",
    "page_list",
    "stat",
    "tensors",
]
