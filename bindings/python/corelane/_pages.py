"""Builds page lists."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from ._errors import InvalidInputError

if TYPE_CHECKING:
    import numpy
    from numpy.typing import ArrayLike, NDArray


def _integers(numbers: Any, what: str) -> NDArray[Any]:
    import numpy  # Here, so that the corelane command starts without it.

    if hasattr(numbers, "cpu"):  # PyTorch
        numbers = numbers.cpu()
    elif hasattr(numbers, "__cuda_array_interface__") and hasattr(
        numbers, "get"
    ):  # CuPy
        numbers = numbers.get()
    elif hasattr(numbers, "__dlpack__") and not hasattr(numbers, "__array__"):
        numbers = numpy.from_dlpack(numbers)
    try:
        array = numpy.asarray(numbers)
    except ValueError as error:
        raise InvalidInputError(f"{what} have no regular shape") from error
    if array.size and array.dtype.kind not in "iu":
        raise InvalidInputError(f"{what} must be 64-bit integers, not {array.dtype}")
    return array


def as_table(pages: Any) -> NDArray[numpy.int64]:
    """Any rows of three integers, as the one kind of array that the native module reads."""
    import numpy

    table = _integers(pages, "pages")
    if table.shape[1:] != (3,) and table.shape != (0,):
        raise InvalidInputError(
            f"pages must have the shape (n, 3), not {table.shape}: local offset, remote offset, "
            "length; corelane.page_list makes them from page numbers"
        )
    return numpy.ascontiguousarray(table.reshape(-1, 3), numpy.int64)


def one_for_each(pages: Any) -> list[Any] | None:
    """The page lists of several pairs of regions; None if `pages` is one list for them all."""
    if not isinstance(pages, list | tuple):
        return list(pages) if getattr(pages, "ndim", 0) == 3 else None
    if not pages:
        return None
    # A row starts with a number, and a page list with a row or with nothing.
    first = pages[0]
    if isinstance(first, list | tuple):
        is_row = bool(first) and getattr(first[0], "ndim", 0) == 0
        is_row = is_row and not isinstance(first[0], list | tuple)
    else:
        is_row = getattr(first, "ndim", 0) == 1 and len(first) > 0
    return None if is_row else list(pages)


def page_list(
    local: ArrayLike, remote: ArrayLike, page_size: int
) -> NDArray[numpy.int64]:
    """The `pages` that pair page number `local[i]` here with page number `remote[i]` at the peer."""
    import numpy

    page_size = operator.index(page_size)
    if not 0 < page_size < 1 << 63:
        raise InvalidInputError(f"page_size cannot be {page_size} bytes")
    here, there = _integers(local, "page numbers"), _integers(remote, "page numbers")
    if here.ndim != 1 or here.shape != there.shape:
        raise InvalidInputError(
            f"local and remote must be lists of one length, not of shapes {here.shape} and "
            f"{there.shape}"
        )
    pages = numpy.full((len(here), 3), page_size, numpy.int64)
    for column, numbers in enumerate((here, there) if len(here) else ()):
        if numbers.min() < 0 or int(numbers.max()) * page_size >= 1 << 63:
            raise InvalidInputError("a page number is negative, or beyond any region")
        pages[:, column] *= numbers.astype(numpy.int64, copy=False)
    return pages
