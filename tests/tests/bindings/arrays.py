"""Each kind of array arrives equal or is refused, and so is each argument that makes no sense."""

import ctypes
import unittest
from typing import Any

import corelane
import numpy as np
from pairs import Pair


class OnlyInterface:
    """Like an array of CuPy's or JAX's, which has the buffer protocol only in name."""

    def __init__(self, array: Any) -> None:
        self.array, self.__array_interface__ = array, array.__array_interface__


class Kinds(Pair):
    def test_plain_data_arrives_equal(self) -> None:
        days = np.arange(12).reshape(3, 4).astype("datetime64[D]")
        dated = np.array([(1, "2026-01-02", "ü")], "i2,M8[s],U3")
        named = np.ones(2, [("O", "c8"), ("Zoo", "f2")])
        for array in (days, days - days[0, 0], days[1, 1, ...], days[:0], dated, named):
            with self.subTest(dtype=array.dtype, shape=array.shape):
                for wrap in (np.asarray, OnlyInterface):
                    into = np.zeros_like(array)
                    source: Any = wrap(array)
                    self.a.send(self.to_b, source).wait()
                    message = self.b.recv(into=into).wait()
                    self.assertEqual(message.nbytes, array.nbytes)
                    self.assertEqual(into.tolist(), array.tolist())
                    self.assertEqual(self.a.register(source).nbytes, array.nbytes)

    def refused(self, memory: Any, words: str) -> None:
        key = self.b.alloc(8).key
        for use in (
            lambda: self.a.send(self.to_b, memory),
            lambda: self.a.recv(into=memory),
            lambda: self.a.register(memory),
            lambda: self.a.write(self.to_b, self.a.alloc(8), key, notify=(0, memory)),
        ):
            self.assertRaisesRegex(corelane.InvalidInputError, words, use)

    def test_objects_and_pointers_are_refused(self) -> None:
        objects: Any = np.array(["row", None], object)
        for memory in (
            objects,
            memoryview(objects),
            OnlyInterface(objects),
            np.zeros(2, "i4,O"),
            np.zeros(2, [("when", "M8[s]"), ("inner", [("what", "O", (2,))])]),
            np.array(["a long row" * 9], np.dtypes.StringDType()),
            (ctypes.py_object * 2)(),
            (ctypes.c_char_p * 2)(),
            (ctypes.c_wchar_p * 2)(),
        ):
            with self.subTest(memory=memory):
                self.refused(memory, "objects")

    def test_fortran_and_strided_arrays_are_refused(self) -> None:
        for dtype in ("f8", "M8[s]"):
            grid = np.arange(12).reshape(3, 4).astype(dtype)
            for gappy in (np.asfortranarray(grid), grid[:, ::2], grid[::-1]):
                self.refused(gappy, "contiguous")

    def test_read_only_dates_stay_so(self) -> None:
        days = np.zeros(2, "M8[D]")
        days.flags.writeable = False
        self.assertRaisesRegex(ValueError, "read-only", self.a.recv, into=days)


class Arguments(Pair):
    def test_nonsense_is_refused(self) -> None:
        invalid = corelane.InvalidInputError
        for size in (0, -1, 1 << 63):
            self.assertRaisesRegex(
                invalid, "page_size", corelane.page_list, [], [], size
            )
        self.assertRaises(TypeError, corelane.page_list, [1], [1], 0.5)
        for depth in (0, -1, 65537):
            self.assertRaisesRegex(invalid, "depth", corelane.attach, depth=depth)
        for timeout in (-1e-9, float("nan"), -float("inf")):
            for call in (corelane.attach, self.a.recv, self.a.recv().wait):
                self.assertRaisesRegex(invalid, "timeout", call, timeout=timeout)
        key = self.b.alloc(8).key
        for addend in (1 << 64, -(1 << 63) - 1):
            self.assertRaises(invalid, self.a.fetch_add, self.to_b, key, 0, addend)


if __name__ == "__main__":
    unittest.main()
