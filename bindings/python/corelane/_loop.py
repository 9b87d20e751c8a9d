"""Awaits operations in asyncio. The loop watches a lane's descriptors while a task waits on it."""

import asyncio
import os
import threading
from typing import TypeVar

from ._errors import Error, ThreadModeError
from ._native import Flights, Operation

T = TypeVar("T")


class _Watch:
    def __init__(self, flights: Flights) -> None:
        self.flights = flights
        self.loop = asyncio.get_running_loop()
        self.waiting: dict[int, list[asyncio.Future[None]]] = {}
        self.next_look: asyncio.Handle | None = None
        # Copies, since closing the lane frees its descriptor's number while the loop still has it.
        self.descriptors = [os.dup(descriptor) for descriptor in flights.watch()]
        for descriptor in self.descriptors:
            self.loop.add_reader(descriptor, self.look)

    def look_soon(self) -> None:
        if self.next_look is None:
            self.next_look = self.loop.call_soon(self.look)

    def look(self) -> None:
        self.cancel_look()
        failure = None
        try:
            settled, is_busy = self.flights.look()
        except Error as error:
            settled, is_busy, failure = list(self.waiting), False, error
        for ticket in settled:
            for future in self.waiting.get(ticket, ()):
                if future.done():
                    continue
                if failure:
                    future.set_exception(failure)
                else:
                    future.set_result(None)
        if is_busy:
            self.look_soon()

    def cancel_look(self) -> None:
        if self.next_look is not None:
            self.next_look.cancel()
            self.next_look = None

    def add(self, ticket: int) -> asyncio.Future[None]:
        future = self.loop.create_future()
        self.waiting.setdefault(ticket, []).append(future)
        self.look_soon()
        return future

    def remove(self, ticket: int, future: asyncio.Future[None]) -> None:
        self.waiting[ticket].remove(future)
        if not self.waiting[ticket]:
            del self.waiting[ticket]
        if not self.waiting:
            self.end()

    def end(self) -> None:
        self.cancel_look()
        while self.descriptors:
            descriptor = self.descriptors.pop()
            self.loop.remove_reader(descriptor)
            os.close(descriptor)
        if _watches.get(self.flights) is self:
            self.flights.unwatch()
            del _watches[self.flights]


_watches: dict[Flights, _Watch] = {}
_starting = threading.Lock()


def _watch(flights: Flights) -> _Watch:
    with _starting:
        watch = _watches.get(flights)
        if watch is None or watch.loop.is_closed():
            watch = _watches[flights] = _Watch(flights)
    if watch.loop is not asyncio.get_running_loop():
        raise ThreadModeError(
            "another event loop awaits this lane; open a lane for each loop"
        )
    return watch


async def finish(operation: Operation[T], flights: Flights, ticket: int) -> T:
    if not operation.done():
        watch = _watch(flights)
        future = watch.add(ticket)
        try:
            # Another thread may have settled it before the watch began.
            if not operation.done():
                await future
        except asyncio.CancelledError:
            operation.cancel()
            raise
        finally:
            watch.remove(ticket, future)
    return operation.wait()
