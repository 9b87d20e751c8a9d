"""The exceptions. The native module finds each by the name of its kind."""


class Error(Exception):
    """Any failure of Corelane's."""

    outcome_is_unknown: bool = False
    """Whether the failed work may have had some or all of its effect. If not, it had none."""


class WouldBlockError(Error):
    """So many posts wait for room that this one would have blocked an event loop."""


class TimedOutError(Error, TimeoutError):
    """The deadline passed."""


class CancelledError(Error):
    """The operation was cancelled, here or by the other end of a large message."""


class NoEngineError(Error, ConnectionError):
    """No daemon could be found."""


class RefusedError(Error):
    """The engine said no: the name is taken, the versions differ, or a limit was reached."""


class EngineLostError(Error, ConnectionError):
    """This client's engine stopped or died. The client attaches again by itself."""


class UnreachableError(Error, ConnectionError):
    """The address cannot be reached until some setting changes."""


class PeerLostError(Error, ConnectionError):
    """The peer, or the way to it, is gone."""


class TransportError(Error, ConnectionError):
    """The NIC or the network failed."""


class BadKeyError(Error):
    """No live region has that key."""


class OutOfBoundsError(Error, IndexError):
    """The access leaves a region."""


class DeniedError(Error, PermissionError):
    """The region's rights forbid the access."""


class MisalignedError(Error, ValueError):
    """An atomic's word is not aligned to 8 bytes."""


class TruncatedError(Error):
    """The message does not fit. It stays, to be received into more memory."""


class StoreFullError(Error):
    """Messages that nobody receives hold back a peer that this receive waits for."""


class UnsupportedError(Error):
    """This path cannot do that."""


class InaccessibleError(Error):
    """Registered memory could not be read or written."""


class InvalidInputError(Error, ValueError):
    """An argument makes no sense, or passes a limit."""


class ConfigError(Error, ValueError):
    """The settings of an embedded engine are wrong."""


class ClosedError(Error, ValueError):
    """The lane or the region has been closed."""


class ThreadModeError(Error, RuntimeError):
    """The calling thread broke the lane's thread mode. Nothing was done."""


class ForkedError(Error, RuntimeError):
    """The handle belongs to the parent of this forked process."""


class ResourceError(Error, OSError):
    """The operating system refused memory, a descriptor, a port or a thread."""
