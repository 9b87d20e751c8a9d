"""An application's own tensor in the stand-in for CUDA, whose device addresses the CPU cannot touch."""

import ctypes
from typing import Any

import numpy as np


class CudaTensor:
    def __init__(self, contents: bytes) -> None:
        cuda, context, address = (
            ctypes.CDLL("libcuda.so.1"),
            ctypes.c_void_p(),
            ctypes.c_uint64(),
        )
        assert cuda.cuInit(0) == 0
        assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        assert cuda.cuCtxPushCurrent_v2(context) == 0
        assert (
            cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(len(contents)))
            == 0
        )
        cuda.standInHostAlias.restype = ctypes.c_void_p
        self.address, self.size = address.value, len(contents)
        self.alias = cuda.standInHostAlias(address)
        ctypes.memmove(self.alias, contents, self.size)

    def contents(self) -> bytes:
        return ctypes.string_at(self.alias, self.size)

    def __dlpack__(self) -> Any:
        """NumPy's capsule for as many bytes, pointed at the GPU."""
        capsule = np.empty(self.size, np.uint8).__dlpack__()
        pointer = ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = (
            ctypes.c_void_p,
            [ctypes.py_object, ctypes.c_char_p],
        )
        tensor = pointer(capsule, b"dltensor")
        ctypes.c_uint64.from_address(tensor).value = self.address
        ctypes.c_int32.from_address(tensor + 8).value = 2  # kDLCUDA
        return capsule
