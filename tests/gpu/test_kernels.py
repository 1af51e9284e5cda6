"""The CUDA back end against the CPU's: the same draws, and the same values and gradients."""

import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import fields, replace
from inspect import signature

import numpy as np
import pytest
import torch

from harness import kernels
from harness.kernels import Backend, Csr, Scaled, backend, compute_indptr, cpu, cuda
from harness.kernels.attention import load_attention
from harness.kernels.autograd import aggregate_maximum, apply_dropout, apply_relu_dropout
from harness.kernels.cuda.launching import Kernel
from harness.kernels.dense import accumulate_product
from tests.gpu.device import DEVICE, REAL, RUNTIME, needs_gpu
from tests.graphs import CPU, assert_close, noise
from tests.kernels.normalisation_reference import load_normalisation

KEYS = [0, 2**31 + 5, 2**63 - 25]
WIDTHS = [1, 12, 131]  # 12 selects the vectorised variants


def generate_matrix(lengths, columns):
    rng, lengths = np.random.default_rng(len(lengths)), torch.tensor(lengths).long()
    size = int(lengths.sum())
    indices = torch.tensor(rng.integers(columns, size=size)).int()
    return Csr(
        compute_indptr(lengths), indices, torch.tensor(rng.normal(size=size)).float(), columns
    )


# Empty rows at both ends, hubs, and lengths on both sides of each tile's size.
LENGTHS = [0, 0, 1, 3, 600, 0, 32, 33, *[2, 0, 5] * 9, 70, 0] * (300 if REAL else 1)
SQUARE = generate_matrix(LENGTHS, len(LENGTHS))
SCALES = noise(2, len(LENGTHS))
CSR_MATRICES = {
    "hubs": SQUARE,
    "no entries": generate_matrix([0, 0], 2),
    "no rows": generate_matrix([], 3),
}
MATRICES = CSR_MATRICES | {
    "scaled": Scaled(SQUARE.indptr, SQUARE.indices, *SCALES, 0.0),
    "looped": Scaled(SQUARE.indptr, SQUARE.indices, *SCALES, 1.5),
}
parametrize_csr = pytest.mark.parametrize("matrix", CSR_MATRICES.values(), ids=CSR_MATRICES)
parametrize_matrix = pytest.mark.parametrize("matrix", MATRICES.values(), ids=MATRICES)


def move_to_device(x, device=DEVICE):
    if isinstance(x, Csr | Scaled):
        return replace(x, **{f.name: move_to_device(getattr(x, f.name), device) for f in fields(x)})
    if isinstance(x, tuple):
        return tuple(move_to_device(part, device) for part in x)
    return x.to(device) if isinstance(x, torch.Tensor) else x


def assert_same(actual, expected):
    if isinstance(expected, Csr):
        actual, expected = tuple(vars(actual).values()), tuple(vars(expected).values())
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif getattr(expected, "dtype", None) == torch.float32:
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5, equal_nan=True)
    else:
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def assert_matches_cpu(name, *arguments):
    actual = getattr(backend(DEVICE), name)(*move_to_device(arguments))
    assert_same(move_to_device(actual, CPU), getattr(backend(CPU), name)(*arguments))


def shuffle_rows(matrix):
    """Return all row indices in random order, with three repeated."""
    rows = noise(len(matrix.indptr) - 1).argsort()
    return torch.cat([rows, rows[:3]])


@pytest.mark.parametrize("module", [cpu, cuda])
def test_a_back_end_has_every_member_of_the_interface(module):
    members = [name for name in vars(Backend) if not name.startswith("_")]
    assert "sample_entries" in members
    for name in members:
        expected = list(signature(getattr(Backend, name)).parameters)[1:]
        assert list(signature(getattr(module, name)).parameters) == expected


@pytest.mark.parametrize("key", KEYS)
def test_uniform(key):
    assert_matches_cpu("draw_uniform", torch.tensor([*range(600), 2**31, 2**40 + 1]), key)


def test_order_and_search():
    values = noise(700).double()
    assert_matches_cpu("argsort", values)
    for count in (0, 1, 2, 7, 64, 700):  # each repeated, as a weight of zero leaves them
        assert_matches_cpu(
            "searchsorted", values[:count].sort().values.repeat_interleave(2), values
        )


@parametrize_matrix
def test_take_and_restrict(matrix):
    assert_matches_cpu("take_rows", matrix, shuffle_rows(matrix))
    for num_thirds in (0, 2):
        columns = noise(matrix.num_columns, seed=1).argsort()[
            : matrix.num_columns * num_thirds // 3
        ]
        assert_matches_cpu("restrict_columns", matrix, shuffle_rows(matrix), columns)


@parametrize_matrix
@pytest.mark.parametrize("with_replacement", [False, True])
def test_sample(matrix, with_replacement):
    for fanout, key in zip((1, 4, 35 if matrix is SQUARE else 2), KEYS, strict=True):
        assert_matches_cpu(
            "sample_entries", matrix, shuffle_rows(matrix), fanout, with_replacement, key
        )


@parametrize_csr
@pytest.mark.parametrize("restart", [0.0, 0.3])
def test_walk(matrix, restart):
    assert_matches_cpu("draw_walks", matrix, shuffle_rows(matrix), 5, restart, KEYS[2])


@parametrize_csr
def test_relabel_and_transpose(matrix):
    for first in ([], [1, 0], [1, 0, 1]):
        assert_matches_cpu("relabel_columns", matrix, torch.tensor(first).long())
    assert_matches_cpu("transpose", matrix)


@parametrize_csr
def test_multiply(matrix):
    right = generate_matrix([index % 4 for index in range(matrix.num_columns)], 5)
    product = backend(DEVICE).multiply_csr(move_to_device(matrix), move_to_device(right)).to(CPU)
    expected = backend(CPU).multiply_csr(matrix, right)
    assert_close(product.to_dense(), expected.to_dense())
    assert product.num_entries == expected.num_entries


@parametrize_csr
def test_dropout_of_entries(matrix):
    assert_matches_cpu("drop_entries", matrix, 977 * torch.arange(matrix.shape[0]), 0.6, KEYS[2])


def assert_same_gradients(function, x, *arguments):
    results = []
    for device in (DEVICE, CPU):
        leaf = x.to(device).detach().requires_grad_()
        output = function(leaf, *move_to_device(arguments, device))
        output.backward(noise(*output.shape[::-1], seed=3).to(device).T)
        results.append((output.detach().cpu(), leaf.grad.cpu()))
    assert_same(*results)


@parametrize_csr
@pytest.mark.parametrize("width", WIDTHS)
def test_aggregation_and_its_gradient(matrix, width):
    x = noise(matrix.num_columns, width)
    assert_same_gradients(lambda x, matrix: kernels.Aggregation(matrix)(x), x, matrix)
    assert_matches_cpu("aggregate", matrix, x, noise(width, seed=1))


@pytest.mark.parametrize("width", WIDTHS)
def test_maximum_and_its_gradient(width):
    matrix = generate_matrix([0, 1, 40, *[3] * 15, 0], 9)
    ties = noise(9, width).round()
    assert_same_gradients(lambda x, matrix: aggregate_maximum(matrix, x), ties, matrix)


@pytest.mark.parametrize("start", [None, (7,), (19, 7)])
def test_dense_products_and_their_gradients(start):
    def function(x, weight, start):
        return accumulate_product(x, weight, None if start is None else start.clone())

    assert_same_gradients(function, noise(19, 5), noise(5, 7), start and noise(*start))
    assert_matches_cpu("compute_transposed_product", noise(19, 5), noise(19, 7))
    assert_matches_cpu("gather_rows", noise(19, 5), torch.tensor([18, 0, 0]))


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(("width", "key"), list(zip(WIDTHS, KEYS, strict=True)))
def test_dropout_and_its_gradient(width, key, relu):
    x, ids = noise(19, width), 10**8 * torch.arange(19)
    x[::4, 0] = torch.nan  # divergence must show
    if relu:
        assert_same_gradients(apply_relu_dropout, x, ids, 0.7, key, False, False)
    else:
        assert_same_gradients(apply_dropout, x, ids, 0.7, key)


def test_offsets_pass_31_bits(tmp_path):
    rows, width = 2**25 + 2, 64
    if REAL:
        x = torch.empty(rows, width, device=DEVICE)
    else:  # a sparse file, of which one page is ever touched
        from tests.gpu.standin import OnDevice

        x = torch.from_file(str(tmp_path / "x"), shared=True, size=rows * width).view(rows, width)
        x.untyped_storage().counted = True
        x = OnDevice(x)
    x[-1] = noise(width).to(DEVICE)
    # A short row and a long one.
    indices = torch.full((41,), rows - 1).int()
    matrix = move_to_device(Csr(torch.tensor([0, 1, 41]), indices, torch.ones(41), rows))
    expected = noise(width).expand(2, width)
    assert_close(cuda.aggregate(matrix, x).cpu(), expected * torch.tensor([[1], [40]]))
    assert_close(cuda.aggregate_maximum(matrix, x)[0].cpu(), expected)


@needs_gpu
def test_outputs_pass_31_bits():
    rows, width = 2**25 + 2, 64
    ids, row = torch.arange(rows + 1, device=DEVICE), noise(1, width)
    copies = Csr(ids, torch.zeros_like(ids[1:]).int(), torch.ones(rows, device=DEVICE), 1)
    x = cuda.aggregate(copies, row.to(DEVICE))
    dropped, signs = cuda.apply_relu_dropout(x, ids[:-1], 0.5, 1, False)
    expected = backend(CPU).apply_relu_dropout(row, torch.tensor([rows - 1]), 0.5, 1, False)[0]
    assert_close(dropped[-1:].cpu(), expected)
    assert_close(cuda.mask_gradient(x, signs, 2.0, True)[-1:].cpu(), expected)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_misaligned_pointer_gives_the_same_result(offset):
    matrix, ids, values = generate_matrix([3, 40, 0], 5), torch.arange(5), noise(41)
    x, host_x = (v[offset : offset + 40].view(5, 8) for v in (values.to(DEVICE), values))
    assert_same(cuda.aggregate(move_to_device(matrix), x).cpu(), cpu.aggregate(matrix, host_x))
    assert_same(
        cuda.apply_dropout(x, move_to_device(ids), 0.5, 1).cpu(),
        cpu.apply_dropout(host_x, ids, 0.5, 1),
    )


@needs_gpu
def test_nothing_compiles_after_load(monkeypatch):
    from triton import knobs

    backend(DEVICE)
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call))
    for size in (1, 15, 16, 100):
        matrix, ids = (
            move_to_device(generate_matrix([size] * size, size)),
            torch.arange(size + 1, device=DEVICE),
        )
        for offset in (0, 1):
            rows = ids[offset:size]
            cuda.relabel_columns(cuda.sample_entries(matrix, rows, size, False, size), rows)
            cuda.draw_walks(cuda.transpose(matrix), rows, size, 0.5, 2**40)
            x = torch.ones(size * size + 1, device=DEVICE)[offset:][: size * size].view(size, size)
            cuda.aggregate(matrix, x, x[0])
            cuda.aggregate_maximum(matrix, x)
            cuda.mask_gradient(
                *cuda.apply_relu_dropout(x, ids[:size], 0.5, offset, True), 2.0, True
            )
    assert not compiled


@pytest.mark.skipif(REAL, reason="the other tests have compiled them for this GPU")
def test_load_compiles_every_binary_without_spills_and_with_128_bit_loads_if_aligned():
    RUNTIME.launched.clear()
    cuda.load(DEVICE)
    load_attention(DEVICE)
    load_normalisation(DEVICE)
    variants = {
        (module_name, name, vector_size)
        for module_name, module in sys.modules.items()
        if module_name.startswith("harness.kernels.cuda.")
        for name, kernel in vars(module).items()
        if isinstance(kernel, Kernel)
        for vector_size in kernel.variants
    }
    assert set(RUNTIME.launched) == variants
    launches = RUNTIME.launched.items()
    request = json.dumps([[*name, dtypes] for (*name, size), dtypes in launches if size == 1])
    command = [sys.executable, "-m", "tests.gpu.compiling", request]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    binaries = json.loads(output)
    targets = Counter(binary["target"] for binary in binaries)
    assert targets == {"sm_80": len(variants), "sm_90": len(variants)}
    assert not [binary for binary in binaries if binary["stack_bytes"]]
    vectorised = [binary for binary in binaries if binary["is_vectorised"]]
    assert "_aggregate" in {binary["name"] for binary in vectorised}
    assert all(binary["num_128_bit_loads"] for binary in vectorised), vectorised
