"""The client and the thread that do an application's publishing and pulling.

Beside the application's client `name` there is one called `name+tensors`. So peers can find it from
the application's address, its messages never meet the application's receives, and it works whatever
the application's thread mode and while that makes no call.
"""

import asyncio
import json
import logging
import math
import re
import secrets
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from .._errors import ClosedError, Error, PeerLostError, UnsupportedError
from .._native import Client, Operation, Peer
from ._registry import Registry

SUFFIX = "+tensors"
PROTOCOL = 1
# The tag of a conversation's first message, which names the tag of the rest.
HELLO = 0
# What reading a peer's JSON raises if that is not as expected.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)

Fields = dict[str, Any]
T = TypeVar("T")


def station_of(address: str) -> str:
    return re.sub(r"^([^/@]*)[^@]*", rf"\1{SUFFIX}", address, count=1)


def application_of(address: str) -> str:
    name, at, host = address.partition("@")
    return name.removesuffix(SUFFIX) + at + host


class Signal:
    """Wakes the tasks that wait for some state to change."""

    def __init__(self) -> None:
        self._next: asyncio.Future[None] | None = None

    def next(self) -> "asyncio.Future[None]":
        if self._next is None:
            self._next = asyncio.get_running_loop().create_future()
        return self._next

    def notify(self) -> None:
        if self._next is not None:
            self._next.set_result(None)
            self._next = None

    async def until(self, holds: Callable[[], object], deadline: float) -> None:
        """Returns at the deadline too."""
        while (
            not holds() and (left := deadline - asyncio.get_running_loop().time()) > 0
        ):
            await asyncio.wait(
                [self.next()], timeout=None if left == math.inf else left
            )


class Conversation:
    """JSON messages between two stations. Each side's last is empty, so none is ever left unread."""

    def __init__(self, station: "Station", peer: Peer, tag: int) -> None:
        self.station, self.peer, self._tag = station, peer, tag
        self._has_heard_end = self._has_ended = False

    def say(self, **fields: Any) -> "asyncio.Task[None]":
        data = json.dumps(fields, separators=(",", ":")).encode() if fields else b""
        send = self.station.client.send
        return self.station.spawn(
            send(self.peer, data, tag=self._tag ^ 1, timeout=math.inf, stream=False)
        )

    async def hear(self, timeout: float = math.inf) -> Fields:
        message = await self.station.client.recv(
            self.peer, tag=self._tag, timeout=timeout
        )
        if not message.data:
            self._has_heard_end = True
            raise PeerLostError(
                f"{application_of(self.peer.address)} has stopped serving"
            )
        return {**json.loads(message.data)}

    def end(self) -> None:
        async def drain() -> None:
            while not self._has_heard_end:
                with suppress(json.JSONDecodeError, UnicodeDecodeError, TypeError):
                    await self.hear()

        if not self._has_ended and not self.station.is_closing:
            self._has_ended = True
            with suppress(Error):
                self.say()
                self.station.spawn(drain())


Service = Callable[[Conversation, Fields], Coroutine[Any, Any, None]]


class Station:
    def __init__(self, application: Client) -> None:
        namespace = application.address.partition("@")[0].rpartition(":")[0]
        self.client = application._attach_beside(namespace, application.name + SUFFIX)
        self.registry = Registry(self.client)
        self.services: dict[str, Service] = {}
        self.is_closing = False
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closing = threading.RLock()
        self._thread = threading.Thread(
            target=self._run, name="corelane-tensors", daemon=True
        )

    def start(self) -> None:
        self._listening = self.spawn(self._listen())
        self._thread.start()

    def call(self, work: Callable[[], object]) -> None:
        """From any thread. Calls are made in order, and before the station stops."""
        with self._closing:
            if self.is_closing:
                raise ClosedError("the client is closed")
            self._loop.call_soon_threadsafe(work)

    def close(self) -> None:
        with suppress(ClosedError):
            self.call(self._listening.cancel)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """A task whose failure matters only to those who await it."""
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.remove(task)
        if not task.cancelled():
            task.exception()

    async def open(self, address: str, service: str, /, **fields: Any) -> Conversation:
        """Waits for the station at `address` to appear."""
        tag = secrets.randbits(62) * 2 + 2
        hello = json.dumps(
            {"protocol": PROTOCOL, "service": service, "tag": tag, **fields}
        )
        try:
            return await self._greet(address, tag, hello)
        except PeerLostError:
            # That was one which we knew earlier, and now its successor is meant.
            return await self._greet(address, tag, hello)

    async def _greet(self, address: str, tag: int, hello: str) -> Conversation:
        conversation = Conversation(self, self.client.peer(address), tag)
        sending: Operation[None] = self.client.send(
            conversation.peer, hello.encode(), tag=HELLO, timeout=math.inf, stream=False
        )
        try:
            await sending
        except asyncio.CancelledError:
            with suppress(Error):
                sending.wait()
                conversation.end()
            raise
        return conversation

    def _run(self) -> None:
        with suppress(Error, asyncio.CancelledError):
            self._loop.run_until_complete(self._listening)
        with self._closing:
            self.is_closing = True
        self._loop.run_until_complete(self._stop_tasks())
        self._loop.close()
        self.client.close()

    async def _stop_tasks(self) -> None:
        while tasks := list(self._tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _listen(self) -> None:
        while True:
            try:
                message = await self.client.recv(tag=HELLO, timeout=math.inf)
            except ClosedError:
                return
            except Error as error:
                logging.getLogger("corelane").warning("a peer was not heard: %s", error)
                await asyncio.sleep(0.1)
            else:
                self.spawn(self._serve(message.peer, message.data))

    async def _serve(self, peer: Peer, data: bytes) -> None:
        try:
            hello = json.loads(data)
            conversation = Conversation(self, peer, hello["tag"] ^ 1)
            try:
                if hello["protocol"] != PROTOCOL:
                    conversation.say(protocol=PROTOCOL)
                else:
                    await self.services[hello["service"]](conversation, hello)
            finally:
                conversation.end()
        except Error:
            # The peer has left, or is lost.
            pass
        except (*MALFORMED, OverflowError) as error:
            logging.getLogger("corelane").warning(
                "%s sent a malformed request for tensors: %r", peer.address, error
            )


def check_protocol(answer: Fields, address: str) -> None:
    if "protocol" in answer:
        raise UnsupportedError(
            f"{address} offers tensors by protocol {answer['protocol']}, and this release has "
            f"{PROTOCOL}; install one release at both ends"
        )
