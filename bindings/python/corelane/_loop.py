"""Awaits operations in asyncio. The loop watches a lane's descriptors while a task waits on it."""

import asyncio
import os
import threading
from contextlib import suppress
from typing import Any

from ._errors import Error, ThreadModeError
from ._native import Flights


class Waiter(asyncio.Future[None]):
    """What a task sleeps on until an operation has ended."""

    def __init__(self, watch: "_Watch", ticket: int, id: int) -> None:
        super().__init__(loop=watch.loop)
        self.watch, self.ticket, self.id = watch, ticket, id
        # What Future.__await__ sets before it yields a future to its task.
        self._asyncio_future_blocking = True

    def cancel(self, msg: Any = None) -> bool:
        if not super().cancel(msg):
            return False
        self.watch.remove(self)
        # Now, so that operations which are cancelled together stop side by side. The task waits
        # for that when it next runs.
        with suppress(Error):
            self.watch.flights.stop(self.id)
        return True


class _Watch:
    def __init__(self, flights: Flights) -> None:
        self.flights = flights
        self.loop = asyncio.get_running_loop()
        self.waiting: dict[int, list[Waiter]] = {}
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
            for waiter in self.waiting.pop(ticket, ()):
                if failure:
                    waiter.set_exception(failure)
                else:
                    waiter.set_result(None)
        if not self.waiting:
            self.end()
        elif is_busy:
            self.look_soon()

    def cancel_look(self) -> None:
        if self.next_look is not None:
            self.next_look.cancel()
            self.next_look = None

    def add(self, ticket: int, id: int) -> Waiter:
        waiter = Waiter(self, ticket, id)
        self.waiting.setdefault(ticket, []).append(waiter)
        self.look_soon()
        return waiter

    def remove(self, waiter: Waiter) -> None:
        self.waiting[waiter.ticket].remove(waiter)
        if not self.waiting[waiter.ticket]:
            del self.waiting[waiter.ticket]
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


def waiter(flights: Flights, ticket: int, id: int) -> Waiter:
    with _starting:
        watch = _watches.get(flights)
        if watch is not None and watch.loop.is_closed():
            watch.end()
            watch = None
        if watch is None:
            watch = _watches[flights] = _Watch(flights)
    if watch.loop is not asyncio.get_running_loop():
        raise ThreadModeError(
            "another event loop awaits this lane; open a lane for each loop"
        )
    return watch.add(ticket, id)


def put_back_soon(flights: Flights) -> None:
    """Lets the other tasks that were cancelled with this one give up their messages first."""

    def put_back() -> None:
        with suppress(Error):
            flights.put_back()

    try:
        asyncio.get_running_loop().call_soon(put_back)
    except RuntimeError:
        put_back()
