"""Builds page lists."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._errors import InvalidInputError

if TYPE_CHECKING:
    import numpy
    from numpy.typing import ArrayLike, NDArray


def page_list(
    local: ArrayLike, remote: ArrayLike, page_size: int
) -> NDArray[numpy.int64]:
    """The `pages` that pair page number `local[i]` here with page number `remote[i]` at the peer."""
    import numpy  # Here, so that the corelane command starts without it.

    here, there = numpy.asarray(local), numpy.asarray(remote)
    if here.ndim != 1 or here.shape != there.shape:
        raise InvalidInputError(
            f"local and remote must be lists of one length, not of shapes {here.shape} and "
            f"{there.shape}"
        )
    pages = numpy.full((len(here), 3), page_size, numpy.int64)
    for column, numbers in enumerate((here, there) if len(here) else ()):
        if numbers.dtype.kind not in "iu":
            raise InvalidInputError(
                f"page numbers must be integers, not {numbers.dtype}"
            )
        if numbers.min() < 0 or int(numbers.max()) * page_size >= 1 << 63:
            raise InvalidInputError("a page number is negative, or beyond any region")
        pages[:, column] *= numbers.astype(numpy.int64, copy=False)
    return pages
