import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
import torch

from harness.kernels.cpu import compilation

KERNEL = """
from compilation import compile_kernel, compile_pending
from helper import get_value

kernel = compile_kernel("i8")(lambda x: get_value())
compile_pending()
print(kernel(0))
"""
HELPER = """
from numba.extending import register_jitable

@register_jitable
def get_value():
    return {}
"""


def test_an_edit_to_a_helper_file_recompiles_its_callers(tmp_path):
    # Copies that import neither torch nor the package start sooner.
    source = Path(compilation.__file__).read_text().replace("import torch\n", "")
    source = source.replace("harness.kernels.cpu.arrays", "arrays")
    (tmp_path / "compilation.py").write_text(source)
    (tmp_path / "arrays.py").write_text("INT64, Array = 'i8[::1]', None")
    (tmp_path / "kernel.py").write_text(KERNEL)
    for value in (1, 22):
        (tmp_path / "helper.py").write_text(HELPER.format(value))
        assert int(subprocess.check_output([sys.executable, tmp_path / "kernel.py"])) == value


@pytest.mark.parametrize(
    ("row_lengths", "expected"),
    [
        ([5] * 9, [0, 3, 6, 9]),
        ([29, 0, 14, 13, *[0] * 30], [0, 1, 4, 34]),
        ([1000, 1, 1], [0, 1, 1, 3]),
        ([], [0, 0, 0, 0]),
    ],
)
@pytest.mark.parametrize("first_entry", [0, 77])
def test_rows_are_split_by_entries_plus_rows(monkeypatch, row_lengths, expected, first_entry):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert compilation.split_rows(np.cumsum([first_entry, *row_lengths])).tolist() == expected


@pytest.mark.parametrize(("work", "expected"), [(1, 1), (compilation.MIN_PARALLEL_WORK, 8)])
def test_small_work_runs_on_one_thread_and_the_count_is_restored(monkeypatch, work, expected):
    thread_counts, observed = [8], []
    monkeypatch.setattr(numba, "get_num_threads", lambda: thread_counts[-1])
    monkeypatch.setattr(numba, "set_num_threads", thread_counts.append)
    monkeypatch.setattr(compilation, "compile_kernel", lambda *_, **__: lambda function: function)
    compilation.compile_parallel_kernel("")(lambda: observed.append(thread_counts[-1]))(work)
    assert observed == [expected] and thread_counts[-1] == 8
