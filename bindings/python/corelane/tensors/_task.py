"""Work on a station's thread, in the guise of an operation."""

import asyncio
import concurrent.futures
import logging
import math
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any, TypeVar

from .._errors import CancelledError, ClosedError, InvalidInputError, TimedOutError
from .._native import Client
from .._unstarted import note_post
from ._station import Station

T = TypeVar("T")


def seconds(timeout: float | None, default: float) -> float:
    if timeout is not None and not timeout >= 0:
        raise InvalidInputError(f"a timeout cannot be {timeout} seconds")
    timeout = default if timeout is None else timeout
    # Python's locks and selectors refuse more.
    return timeout if timeout < 1e9 else math.inf


class Task(Coroutine[Any, Any, T]):
    """Has what an `Operation` has: call `wait`, `await` it, or make an asyncio task of it. Dropping it
    does not stop the work, whose failure is then logged."""

    def __init__(
        self,
        client: Client,
        station: Station,
        what: str,
        work: Callable[[], Coroutine[Any, Any, T]],
    ) -> None:
        self._is_awaited = self._is_seen = False
        self._client, self._station, self._what = client, station, what
        self._steps: Generator[Any, Any, T] | None = None
        self._running: asyncio.Task[T] | None = None
        self._outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._outcome.set_running_or_notify_cancel()
        station.call(lambda: self._start(work()))
        if loop := asyncio._get_running_loop():
            note_post(loop, self)

    def _start(self, work: Coroutine[Any, Any, T]) -> None:
        self._running = self._station.spawn(work)
        self._running.add_done_callback(self._settle)

    def _settle(self, task: "asyncio.Task[T]") -> None:
        self._running = None
        if task.cancelled():
            kind = ClosedError if self._station.is_closing else CancelledError
            stopped = kind(f"{self._what} was stopped before its end")
            stopped.outcome_is_unknown = True
            self._outcome.set_exception(stopped)
        elif error := task.exception():
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(task.result())

    def wait(self, timeout: float | None = None) -> T:
        """Gives the result or raises the failure. After `timeout` seconds it raises TimedOutError, and
        the work goes on. Ctrl-C cancels the work."""
        limit = seconds(timeout, math.inf)
        self._is_awaited = True
        try:
            self._outcome.exception(None if limit == math.inf else limit)
        except concurrent.futures.TimeoutError:
            error = TimedOutError(f"the wait timed out; {self._what} goes on")
            error.outcome_is_unknown = True
            raise error from None
        except BaseException:
            self.close()
            raise
        self._is_seen = True
        return self._outcome.result()

    def done(self) -> bool:
        return self._outcome.done()

    def cancel(self) -> None:
        """The work still ends: with CancelledError, or as it would have if that was too late."""

        def stop() -> None:
            # A turn later, so that the work has begun and can clean up.
            if self._running:
                asyncio.get_running_loop().call_soon(self._running.cancel)

        self._is_seen = True
        with suppress(ClosedError):
            self._station.call(stop)

    def close(self) -> None:
        """Cancels the work, and blocks until it touches no memory."""
        self.cancel()
        self._outcome.exception()

    def __await__(self) -> Generator[Any, Any, T]:
        self._is_awaited = True
        try:
            return (yield from asyncio.wrap_future(self._outcome))
        except asyncio.CancelledError:
            self.close()
            raise
        finally:
            self._is_seen |= self.done()

    def send(self, value: Any, /) -> Any:
        self._steps = self._steps or self.__await__()
        return self._steps.send(value)

    def throw(self, exception: Any, /, *details: Any) -> Any:
        if self._steps is None:
            self.close()
            self._steps = self.__await__()
        return self._steps.throw(exception, *details)

    def __del__(self) -> None:
        if not self._is_seen and self.done() and (error := self._outcome.exception()):
            logging.getLogger("corelane").warning(
                "%s, which nobody waited for, failed: %s", self._what, error
            )
