"""Closes lanes at the normal end of a process, so that an embedded engine sends what it holds."""

import atexit
import os
import sys
import threading
from weakref import WeakSet

from ._native import Flights

_open: WeakSet[Flights] = WeakSet()
_prepared_in: int | None = None


def close_at_exit(flights: Flights) -> None:
    global _prepared_in
    _open.add(flights)
    # Any process that multiprocessing starts has this module.
    util = sys.modules.get("multiprocessing.util")
    if util and _prepared_in != os.getpid():
        _prepared_in = pid = os.getpid()

        def finalize(_: object = None) -> None:
            if pid == os.getpid():
                util.Finalize(None, _end_child, exitpriority=-sys.maxsize)

        finalize()
        # A child may attach while it imports the main module, after which its finalizers are cleared.
        util.register_after_fork(_open, finalize)


@atexit.register
def _close_all() -> None:
    for flights in list(_open):
        flights.close()


def _end_child() -> None:
    """Unless it was spawned, a child of multiprocessing ends with os._exit, which skips atexit."""
    import multiprocessing

    if multiprocessing.parent_process() is None:
        return
    method = getattr(multiprocessing.current_process(), "_start_method", None)
    if (method or multiprocessing.get_start_method()) == "spawn":
        return
    if _working_threads():
        # The child joins its threads only after its finalizers, and this one with them.
        threading.Thread(target=_close_after_threads, daemon=False).start()
    else:
        _close_all()


def _working_threads() -> list[threading.Thread]:
    ending = (threading.current_thread(), threading.main_thread())
    return [
        thread
        for thread in threading.enumerate()
        if thread.is_alive() and not thread.daemon and thread not in ending
    ]


def _close_after_threads() -> None:
    # The main thread stops once it has told thread pools to finish.
    threading.main_thread().join()
    while threads := _working_threads():
        threads[0].join()
    _close_all()
