"""Tensors by name: a trainer publishes its weights where they lie, and workers pull them into theirs.

publication = corelane.tensors.publish(trainer, "policy", model.state_dict())
corelane.tensors.pull(worker, "trainer", "policy", into=model.state_dict()).wait()
publication.retire().wait()  # Now the trainer may change them.
"""

import operator
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .._errors import InvalidInputError
from .._native import Client, Peer
from ._errors import MismatchError, VersionLostError
from ._layout import check_writable, describe
from ._publisher import MOST_COUNTED, Publisher, Version
from ._pull import Pull, Pulled, Puller
from ._station import Station
from ._task import Task, seconds

__all__ = [
    "MismatchError",
    "Publication",
    "Pulled",
    "Task",
    "VersionLostError",
    "publish",
    "pull",
]

MOST_NAME = 1024


class _Roles(NamedTuple):
    station: Station
    publisher: Publisher
    puller: Puller


_roles: WeakKeyDictionary[Client, _Roles] = WeakKeyDictionary()
_starting = threading.Lock()


def _roles_of(client: Client, name: str) -> _Roles:
    if not isinstance(client, Client):
        raise TypeError(f"tensors need a client, not a {type(client).__name__}")
    if not isinstance(name, str) or not 0 < len(name) <= MOST_NAME:
        raise InvalidInputError(
            f"the name must be a string of 1 to {MOST_NAME} characters"
        )
    # Raises if the client is closed, is another thread's, or is a parent process's.
    _ = client.address
    with _starting:
        if client not in _roles:
            station = Station(client)
            _roles[client] = _Roles(station, Publisher(station), Puller(station))
            station.start()
            client._at_close(station.close)
        return _roles[client]


class Publication:
    """One version of some tensors. It is offered until it is retired or followed by the next, or its
    client closes, whether or not this object is kept. A `with` block retires it."""

    def __init__(self, client: Client, roles: _Roles, version: Version) -> None:
        self._client, self._roles, self._version = client, roles, version

    @property
    def version(self) -> int:
        return self._version.number

    def retire(self, readers: int = 0, *, timeout: float | None = None) -> Task[int]:
        """Waits until `readers` workers have this version, admits no more, and waits for the pulls
        that are under way. Those that outlast `timeout` will fail. The result is how many workers
        have it; too few is a TimedOutError. However this ends, the tensors may then be changed."""
        if not 0 <= operator.index(readers) <= MOST_COUNTED:
            raise InvalidInputError(f"readers cannot be {readers}")
        limit, version = seconds(timeout, self._client._timeout), self._version
        return Task(
            self._client,
            self._roles.station,
            f"the retirement of {version.name!r}",
            lambda: self._roles.publisher.retire(version, readers, limit),
        )

    def __enter__(self) -> "Publication":  # noqa: PYI034 - Self needs Python 3.11
        return self

    def __exit__(self, *_details: object) -> None:
        self.retire().wait()


def publish(
    client: Client,
    name: str,
    tensors: Mapping[str, Any],
    *,
    version: int | None = None,
    slices: Mapping[str, Any] | None = None,
    stream: object = None,
) -> Publication:
    """Offers `tensors` under `name`, with no copy. Leave them unchanged until they are retired.

    `version` must grow, and by default counts from 1. `slices` says, for each tensor that is a shard,
    which part of the whole it is. GPU tensors are offered once the work now on `stream` has ended.
    """
    number = None if version is None else operator.index(version)
    described, roles = describe(tensors, slices), _roles_of(client, name)
    lease = roles.station.registry.lease(described.values(), False, stream)
    return Publication(
        client, roles, roles.publisher.publish(name, number, described, lease)
    )


def pull(
    client: Client,
    peer: Peer | str | Sequence[Peer | str],
    name: str,
    into: Mapping[str, Any],
    *,
    min_version: int | None = None,
    slices: Mapping[str, Any] | None = None,
    strict: bool = True,
    timeout: float | None = None,
    stream: object = None,
) -> Task[Pulled]:
    """Fills `into` with one whole version of `name`, from one publisher or from several that have a
    part each. It waits until they offer one, of at least `min_version`.

    `slices` says, for each tensor that is to be a shard, which part of the whole it is. Unless `strict`
    is false, `into` must name all that is published. After a failure it may hold a mix of versions.
    """
    peers = [peer] if isinstance(peer, Peer | str) else list(peer)
    if not peers:
        raise InvalidInputError("a pull needs a publisher")
    least = None if min_version is None else operator.index(min_version)
    described, roles = describe(into, slices), _roles_of(client, name)
    for key, tensor in described.items():
        check_writable(key, tensor)
    limit = seconds(timeout, client._timeout)
    addresses = [
        (client.peer(it) if isinstance(it, str) else it).address for it in peers
    ]
    lease = roles.station.registry.lease(described.values(), True, stream)
    work = Pull(
        roles.puller, list(dict.fromkeys(addresses)), name, described, lease, strict
    )
    return Task(
        client, roles.station, f"the pull of {name!r}", lambda: work.run(least, limit)
    )
