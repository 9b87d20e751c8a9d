"""Closes lanes when the interpreter exits, so that an embedded engine sends what it holds."""

import atexit
from weakref import WeakSet

from ._native import Lane

OPEN: WeakSet[Lane] = WeakSet()


@atexit.register
def _close_all() -> None:
    for lane in list(OPEN):
        lane.close()
