"""The publisher's side: its versions, their readers, and whom each reader fetches from.

A reader asks for a version, reads it, and then asks whether it still stands. Only a yes makes its
pull succeed. So a version is withdrawn by saying no from then on, which waits for nobody.
"""

import asyncio
import json
import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .._errors import Error, InvalidInputError, TimedOutError
from ._layout import Tensor
from ._registry import Lease
from ._station import Conversation, Fields, Signal, Station

# How many of the workers that have a version are counted, and how many names' numbers are kept.
MOST_COUNTED = 1 << 16


class _Post(NamedTuple):
    """Where a reader that is on its way serves others."""

    address: str
    ticket: str
    host: str
    digest: str
    changes: int


@dataclass(eq=False)
class _Reader:
    post: _Post | None = None
    is_fed_by_its_host: bool = False
    tried: set[_Post | None] = field(default_factory=set)


class Version:
    def __init__(
        self, name: str, number: int, tensors: Mapping[str, Tensor], lease: Lease
    ) -> None:
        self.name, self.number = name, number
        self.lease: Lease | None = lease
        """None once the version is withdrawn."""
        self.manifest = json.dumps({name: it.layout for name, it in tensors.items()})
        self.keys = [bytes(region.key).hex() for region in lease.regions]
        self.is_open = True
        self.readers: set[_Reader] = set()
        self.chain: list[_Reader] = []
        """The readers on other hosts, as they came."""
        self.served: set[str] = set()
        self._counted = [
            it.array
            for it in tensors.values()
            if it.is_torch and not it.array.is_inference()
        ]

    def changes(self) -> int:
        """Grows with each change in place that PyTorch knows of."""
        return sum([tensor._version for tensor in self._counted])

    def withdraw(self) -> None:
        self.is_open, self.lease, self._counted = False, None, []

    def source_for(self, reader: _Reader) -> _Post | None:
        """The last earlier reader of the same bytes: on this one's host, or else one that gets them
        over the network. So the readers form a chain that enters and leaves each host once."""
        own, far = reader.post, None
        assert own
        reader.is_fed_by_its_host = False
        for other in reversed(self.chain[: self.chain.index(reader)]):
            post = other.post
            if not post or post in reader.tried:
                continue
            if (post.digest, post.changes) != (own.digest, own.changes):
                continue
            if post.host == own.host:
                reader.is_fed_by_its_host = True
                return post
            if not far and not other.is_fed_by_its_host and "@" in post.address:
                far = post
        return far


class Publisher:
    def __init__(self, station: Station) -> None:
        self._station = station
        self._latest: dict[str, Version] = {}
        self._standing: set[Version] = set()
        self._changed = Signal()
        self._numbers: dict[str, int] = {}
        self._numbering = threading.Lock()
        station.services["version"] = self._serve

    def publish(
        self, name: str, number: int | None, tensors: Mapping[str, Tensor], lease: Lease
    ) -> Version:
        """From any thread."""
        with self._numbering:
            last = self._numbers.get(name)
            if number is None:
                number = 1 if last is None else last + 1
            elif last is not None and number <= last:
                raise InvalidInputError(
                    f"version {number} of {name!r} cannot follow version {last}"
                )
            version = Version(name, number, tensors, lease)
            self._station.call(lambda: self._install(version))
            self._numbers.pop(name, None)
            self._numbers[name] = number
            if len(self._numbers) > MOST_COUNTED:
                del self._numbers[next(iter(self._numbers))]
        return version

    def _install(self, new: Version) -> None:
        for old in [it for it in self._standing if it.name == new.name]:
            old.is_open = False
            # If the two share memory, the old one has been overwritten.
            if not old.readers or _share_memory(old, new):
                self._withdraw(old)
        self._latest[new.name] = new
        self._standing.add(new)
        self._changed.notify()

    def _withdraw(self, version: Version) -> None:
        version.withdraw()
        self._standing.discard(version)
        if self._latest.get(version.name) is version:
            del self._latest[version.name]
        self._changed.notify()

    async def retire(self, version: Version, readers: int, timeout: float) -> int:
        deadline = asyncio.get_running_loop().time() + timeout
        try:
            await self._changed.until(
                lambda: len(version.served) >= readers or not version.is_open, deadline
            )
            version.is_open = False
            await self._changed.until(
                lambda: not version.readers or not version.lease, deadline
            )
            if version.readers and version.lease:
                logging.getLogger("corelane").warning(
                    "%d pulls of version %d of %r were too slow, and will fail",
                    *(len(version.readers), version.number, version.name),
                )
        finally:
            self._withdraw(version)
        if len(version.served) < readers:
            raise TimedOutError(
                f"version {version.number} of {version.name!r} is retired, and only "
                f"{len(version.served)} of {readers} workers have pulled it"
            )
        return len(version.served)

    def _open_version(self, name: str, least: int | None) -> Version | None:
        version = self._latest.get(name)
        fits = (
            version and version.is_open and (least is None or version.number >= least)
        )
        return version if fits else None

    async def _serve(self, conversation: Conversation, hello: Fields) -> None:
        name, least = hello["name"], hello["least"]
        hearing = self._station.spawn(conversation.hear())
        try:
            if not self._open_version(name, least):
                offered = [
                    (it.name, it.number) for it in self._latest.values() if it.is_open
                ]
                conversation.say(offered=offered[:8])
            while not (version := self._open_version(name, least)):
                wakes: list[asyncio.Future[Fields] | asyncio.Future[None]]
                wakes = [hearing, self._changed.next()]
                await asyncio.wait(wakes, return_when=asyncio.FIRST_COMPLETED)
                if hearing.done():
                    return
            reader = _Reader()
            version.readers.add(reader)
            try:
                await self._attend(conversation, hello, hearing, version, reader)
            finally:
                version.readers.remove(reader)
                if reader.post:
                    version.chain.remove(reader)
                if not version.is_open and not version.readers:
                    self._withdraw(version)
                self._changed.notify()
        finally:
            hearing.cancel()

    async def _attend(
        self,
        conversation: Conversation,
        hello: Fields,
        first: "asyncio.Task[Fields]",
        version: Version,
        reader: _Reader,
    ) -> None:
        changes = version.changes()
        try:
            for work in version.lease.gpu_work if version.lease else ():
                await work
        except Error as error:
            conversation.say(failure=str(error))
            return
        conversation.say(
            version=version.number, keys=version.keys, tensors=version.manifest
        )
        request = await first
        while request["ask"] == "source":
            if not reader.post:
                given = (
                    hello["address"],
                    request["ticket"],
                    hello["host"],
                    request["digest"],
                )
                address, ticket, host, digest = map(str, given)
                reader.post = _Post(address, ticket, host, digest, changes)
                version.chain.append(reader)
            source = version.source_for(reader)
            reader.tried.add(source)
            conversation.say(source=source and source[:2])
            request = await conversation.hear()
        if not version.lease:
            conversation.say(lost="its publisher has withdrawn or overwritten it")
        elif version.changes() != changes:
            conversation.say(
                lost="its publisher changed a tensor meanwhile, and must retire a version first"
            )
        else:
            await conversation.say(lost=None)
            if len(version.served) < MOST_COUNTED:
                version.served.add(f"{hello['host']} {hello['address']}")


def _share_memory(old: Version, new: Version) -> bool:
    spans = [
        (key[2], it is old) for it in (old, new) if it.lease for key in it.lease.keys
    ]
    ends = [0, 0]
    for span, is_old in sorted(spans, key=lambda it: it[0].address):
        if span.nbytes and span.address < ends[not is_old]:
            return True
        ends[is_old] = max(ends[is_old], span.address + span.nbytes)
    return False
