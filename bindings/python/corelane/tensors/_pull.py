"""A pull from start to end: agree on a version, fetch it, and have its publishers confirm it."""

import asyncio
import json
import math
import socket
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._errors import (
    BadKeyError,
    Error,
    InaccessibleError,
    TimedOutError,
    TransportError,
)
from .._native import Key
from ._errors import VersionLostError
from ._fetch import SILENCE, Fetch, Relays, read_keys
from ._layout import Tensor, read_layout
from ._plan import Plan, Unpack
from ._registry import Lease
from ._station import MALFORMED, Conversation, Station, check_protocol, station_of

# For as many sets of tensors, the last plan is kept.
MOST_PLANS = 4


class Pulled(NamedTuple):
    """The result of a pull."""

    version: int
    nbytes: int
    sources: tuple[str, ...]
    """The addresses of the publishers and the workers that the bytes came from."""


class _Offer(NamedTuple):
    publisher: Conversation
    version: int
    keys: list[Key]
    manifest: str


class Puller:
    """What a station's pulls share."""

    def __init__(self, station: Station) -> None:
        self.station, self.relays = station, Relays(station)
        self._plans: list[tuple[object, Plan]] = []

    def plan(
        self, tensors: Mapping[str, Tensor], manifests: list[str], strict: bool
    ) -> Plan:
        wanted = {name: it.layout for name, it in tensors.items()}
        can_unpack = frozenset(
            name for name, it in tensors.items() if it.is_torch or not it.span.is_on_gpu
        )
        facts = (list(wanted.items()), can_unpack, manifests, strict)
        for known, plan in self._plans:
            if known == facts:
                return plan
        offers = [
            {name: read_layout(fields) for name, fields in json.loads(manifest).items()}
            for manifest in manifests
        ]
        plan = Plan(wanted, can_unpack, offers, strict)
        self._plans = [(facts, plan), *self._plans][:MOST_PLANS]
        return plan


class Pull:
    def __init__(
        self,
        puller: Puller,
        addresses: list[str],
        name: str,
        tensors: Mapping[str, Tensor],
        lease: Lease,
        strict: bool,
    ) -> None:
        self._puller, self._station = puller, puller.station
        self._addresses, self._name, self._strict = addresses, name, strict
        self._tensors, self._lease = tensors, lease
        self._conversations: list[Conversation] = []
        self._fetches: list[Fetch] = []
        self._tasks: list[asyncio.Task[Any]] = []
        self._awaited: dict[str, str] = {}
        """Why each publisher has offered nothing yet."""

    async def run(self, least: int | None, timeout: float) -> Pulled:
        loop = asyncio.get_running_loop()
        try:
            limit = None if timeout == math.inf else timeout
            deadline = loop.time() + timeout
            version, plan, staging = await asyncio.wait_for(self._fetch(least), limit)
            patience = SILENCE + (loop.time() - self._began) / 4
            deadline = min(deadline, loop.time() + patience)
            for fetch in self._fetches:
                await fetch.outwait_followers(deadline)
            for part in plan.unpacks:
                _unpack(staging, part, self._tensors[part.name])
            sources = dict.fromkeys(
                it for fetch in self._fetches for it in fetch.sources
            )
            return Pulled(version, plan.nbytes, tuple(sources))
        except Error as error:
            error.outcome_is_unknown = bool(self._fetches)
            raise
        except asyncio.TimeoutError:  # noqa: UP041 - not the built-in before Python 3.11
            why = next(iter(self._awaited.values()), "its tensors had not all arrived")
            failure: Error = TimedOutError(
                f"the pull of {self._name!r} timed out: {why}"
            )
        except MALFORMED as error:
            failure = TransportError(
                f"the offer of {self._name!r} is malformed: {error!r}"
            )
        finally:
            self._end()
        failure.outcome_is_unknown = bool(self._fetches)
        raise failure

    def _end(self) -> None:
        """Never yields, so that no further cancellation can cut it short."""
        for task in self._tasks:
            task.cancel()
        for fetch in self._fetches:
            fetch.stop()
        for conversation in self._conversations:
            conversation.end()
        followers = [
            task for it in self._fetches for task in it.followers.values() if task
        ]
        for task in followers:
            task.cancel()
        if followers:
            self._station.registry.revoke(self._lease)
        # An exception's traceback may keep this object, and must not keep the tensors.
        self._tensors, self._lease = {}, Lease()

    async def _all(self, works: list[Any]) -> list[Any]:
        tasks = [self._station.spawn(work) for work in works]
        self._tasks += tasks
        return await asyncio.gather(*tasks)

    async def _fetch(self, least: int | None) -> tuple[int, Plan, Any]:
        """Gives the version, its plan and the staging buffer."""
        # Before asking, so that no publisher waits for this GPU.
        for work in self._lease.gpu_work:
            await work
        offers = await self._agree(least)
        plan = self._puller.plan(
            self._tensors, [it.manifest for it in offers], self._strict
        )
        staging = np.empty(plan.staged_bytes, np.uint8)
        if plan.staged_bytes:
            self._station.registry.add_buffer(self._lease, staging)
        self._began = asyncio.get_running_loop().time()
        self._fetches = [
            Fetch(
                self._puller.relays, it.publisher, it.keys, share, self._lease.regions
            )
            for it, share in zip(offers, plan.shares)
        ]
        try:
            await self._all([fetch.run() for fetch in self._fetches])
        except BadKeyError:
            raise self._lost(offers[0], "its publisher has freed it") from None
        await self._all([self._confirm(offer) for offer in offers])
        return offers[0].version, plan, staging

    async def _agree(self, least: int | None) -> list[_Offer]:
        """Holds one version at every publisher."""
        offers: dict[str, _Offer] = {}
        while behind := [it for it in self._addresses if it not in offers]:
            offers.update(
                zip(behind, await self._all([self._ask(it, least) for it in behind]))
            )
            least = max(it.version for it in offers.values())
            for address in [
                address for address, it in offers.items() if it.version < least
            ]:
                offers.pop(address).publisher.end()
        return [offers[address] for address in self._addresses]

    async def _ask(self, address: str, least: int | None) -> _Offer:
        self._awaited[address] = f"{address} is absent, or has published nothing"
        publisher = await self._station.open(
            station_of(address),
            "version",
            name=self._name,
            least=least,
            address=self._station.client.address,
            host=socket.gethostname(),
        )
        self._conversations.append(publisher)
        self._awaited[address] = f"{address} has not answered"
        answer = await publisher.hear()
        check_protocol(answer, address)
        if "offered" in answer:
            offered = ", ".join(
                f"version {n} of {name!r}" for name, n in answer["offered"]
            )
            wanted = "it" if least is None else f"version {least} or later"
            self._awaited[address] = (
                f"{address} did not publish {wanted}; it had {offered or 'none'}"
            )
            answer = await publisher.hear()
        if "failure" in answer:
            raise InaccessibleError(
                f"{address} cannot offer its tensors: {answer['failure']}"
            )
        del self._awaited[address]
        return _Offer(
            publisher, int(answer["version"]), read_keys(answer), answer["tensors"]
        )

    async def _confirm(self, offer: _Offer) -> None:
        offer.publisher.say(ask="confirm")
        if why := (await offer.publisher.hear())["lost"]:
            raise self._lost(offer, why)

    def _lost(self, offer: _Offer, why: str) -> VersionLostError:
        return VersionLostError(
            f"version {offer.version} of {self._name!r} did not arrive whole: {why}; pull again"
        )


def _unpack(staging: Any, part: Unpack, tensor: Tensor) -> None:
    into, size = tensor.array, tensor.layout.itemsize
    if not tensor.is_torch:
        into[part.slices] = np.ndarray(
            part.shape, into.dtype, staging, part.offset, part.strides
        )
        return
    torch = sys.modules["torch"]
    # NumPy lacks some of PyTorch's dtypes, and PyTorch some of NumPy's strides.
    words = "c16" if size == 16 else f"i{size}"
    source = np.ndarray(part.shape, words, staging, part.offset, part.strides)
    if any(stride < 0 or stride % size for stride in part.strides):
        source = source.copy()
    with torch.inference_mode():
        into[part.slices].copy_(torch.from_numpy(source).view(into.dtype))
    if into.is_cuda:
        torch.cuda.current_stream(into.device).synchronize()
