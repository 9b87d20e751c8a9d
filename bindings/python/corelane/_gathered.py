"""Gives back the messages that a `gather` had collected when it was cancelled.

`gather(a, b)` makes a task of each receive, which nobody else can reach. If it is cancelled after `a`
has ended, it drops that task's result. asyncio has no public way to learn of this, so we find the
gather through the callback that it has left on the task.
"""

import asyncio
from typing import Any

from ._native import Operation


def keep_for_gather(receive: Operation[Any]) -> bool:
    """For a receive that ends as a task. Says whether its message is a gather's to lose."""
    task: Any = asyncio.current_task()
    # A gather clears this flag on the tasks that it has made itself.
    if not task or task.get_coro() is not receive or task._log_destroy_pending:
        return False
    gather = _gather_of(task)
    if gather is None or gather.done():
        return False
    if not hasattr(gather, "_corelane_receives"):
        gather._corelane_receives = []
        # Before the task that awaits the gather, which may receive again or reuse the memory.
        waiters = list(gather._callbacks or ())
        gather.add_done_callback(_settle)
        for callback, context in waiters:
            gather.remove_done_callback(callback)
            gather.add_done_callback(callback, context=context)
    gather._corelane_receives.append(receive)
    return True


def _settle(gather: Any) -> None:
    # Not `exception()`, after which asyncio would no longer log one that nobody has seen.
    is_cancelled = isinstance(gather._exception, asyncio.CancelledError)
    for receive in gather._corelane_receives:
        if is_cancelled or gather.cancelled():
            receive.close()
        else:
            receive.done()


def _gather_of(task: Any) -> Any:
    for callback, _ in task._callbacks or ():
        if getattr(callback, "__qualname__", "") == "gather.<locals>._done_callback":
            index = callback.__code__.co_freevars.index("outer")
            return callback.__closure__[index].cell_contents
    return None
