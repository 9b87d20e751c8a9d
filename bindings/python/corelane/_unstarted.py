"""Cancels an operation whose task was cancelled before it could await it.

In `gather(wait_for(client.read(…), 1))` the read is posted at once. If the caller is cancelled before
the loop's next turn, `wait_for` never runs, and so never passes the cancellation on. Hence, for a
few turns after a post, we look for operations among the arguments of tasks that are about to die
unstarted. Each look is queued before those tasks' first steps.
"""

import asyncio
import inspect
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

# Each turn starts one more level of nested tasks.
TURNS = 4


class _Work(Protocol):
    @property
    def _is_awaited(self) -> bool: ...
    def close(self) -> None: ...


class _Post(NamedTuple):
    operation: _Work
    task: "asyncio.Task[Any]"
    turns_left: int


class _Look:
    def __init__(self) -> None:
        self.posts: list[_Post] = []

    def __call__(self, loop: asyncio.AbstractEventLoop) -> None:
        del _next_looks[id(loop)]
        posts = [it for it in self.posts if not it.operation._is_awaited]
        is_in_doubt = any(_is_cancelled(it.task) for it in posts)
        doomed = _doomed_arguments() if is_in_doubt else ()
        for operation, task, turns_left in posts:
            if id(operation) in doomed:
                operation.close()
            elif turns_left > 1:
                _follow(loop, _Post(operation, task, turns_left - 1))


# By the id of the loop, whose queue keeps each alive.
_next_looks: WeakValueDictionary[int, _Look] = WeakValueDictionary()


def note_post(loop: asyncio.AbstractEventLoop, operation: _Work) -> None:
    if task := asyncio.current_task(loop):
        _follow(loop, _Post(operation, task, TURNS))


def _follow(loop: asyncio.AbstractEventLoop, post: _Post) -> None:
    look = _next_looks.get(id(loop))
    if look is None:
        look = _next_looks[id(loop)] = _Look()
        loop.call_soon(look, loop)
    look.posts.append(post)


def _is_cancelled(task: Any) -> bool:
    if hasattr(task, "cancelling"):
        return bool(task.cancelling())
    # Python 3.10.
    return bool(task._must_cancel or getattr(task._fut_waiter, "_cancel_requested", 0))


def _doomed_arguments() -> set[int]:
    found: set[int] = set()
    for task in filter(_is_cancelled, asyncio.all_tasks()):
        work = task.get_coro()
        if (
            inspect.iscoroutine(work)
            and inspect.getcoroutinestate(work) == inspect.CORO_CREATED
        ):
            for it in inspect.getcoroutinelocals(work).values():
                found.update(map(id, it if type(it) in (list, tuple) else [it]))
    return found
