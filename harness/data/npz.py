"""Reading the arrays of an .npz file in bounded memory."""

import math
import zipfile
from pathlib import Path

import numpy as np
from numpy.lib import format as npy_format

from harness.data.disk import allocate_array, split_range


def list_npz_arrays(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def read_npz_array(path: Path, name: str) -> np.ndarray:
    """Like `np.load(path)[name]`, but it unpacks into an array from `allocate_array`."""
    with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
        is_version_1 = npy_format.read_magic(file) == (1, 0)
        read_header = (
            npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
        )
        shape, is_fortran_order, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError(f"{name} holds pickled objects, which are not read")
        num_bytes = math.prod(shape) * dtype.itemsize
        if num_bytes != archive.getinfo(file.name).file_size - file.tell():
            raise ValueError(f"{name} does not have the {num_bytes:,} bytes of its shape {shape}")
        buffer = allocate_array((num_bytes,), np.uint8)
        for chunk in split_range(num_bytes):
            buffer[chunk] = np.frombuffer(file.read(chunk.stop - chunk.start), np.uint8)
    return np.ndarray(shape, dtype, buffer, order="F" if is_fortran_order else "C")
