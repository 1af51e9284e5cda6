import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.errors import PluginError
from harness.kernels import attention
from harness.kernels.attention import aggregate_weighted, attend, attend_projected, load_attention
from harness.kernels.cpu import gathering
from tests.graphs import CPU, assert_close, assert_same_function, fits, matrices, noise
from tests.kernels.attention_reference import (
    aggregate_densely,
    attend_densely,
    make_inputs,
    make_matrix,
)

HUBS = make_matrix([0, 0, 1, 3, 2000, 0, 32, 33, *[2, 0, 5] * 9, 70, 0], 50)
WIDTHS = [1, 7, 8, 9, 16, 31, 32, 47, 64, 65, 131]


@given(matrices(), st.integers(1, 5), st.sampled_from(WIDTHS), st.sampled_from([0.2, 0, -1, 3]))
def test_attention_and_its_gradients_match_dense_torch(matrix, heads, width, slope):
    inputs = make_inputs(matrix, heads, width)
    expected = attend_densely(matrix, *inputs, slope)
    assert_same_function(attend(matrix, *inputs, slope), expected, inputs)


@pytest.mark.parametrize("rate", [0.0, 0.6])
@pytest.mark.parametrize(("heads", "width"), [(1, 47), (3, 5), (8, 8), (4, 64), (19, 3)])
def test_attention_with_hubs_dropout_and_prefetching(monkeypatch, heads, width, rate):
    monkeypatch.setattr(gathering, "MAX_CACHED_BYTES", 0)
    inputs, options = make_inputs(HUBS, heads, width), (0.2, rate, 2**62 + 3)
    expected = attend_densely(HUBS, *inputs, *options)
    assert_same_function(attend(HUBS, *inputs, *options), expected, inputs)


@pytest.mark.parametrize("aggregates_first", [False, True])
@pytest.mark.parametrize("rate", [0.0, 0.6])
@pytest.mark.parametrize(("in_width", "heads", "width"), [(16, 1, 3), (70, 4, 8), (131, 3, 20)])
def test_both_orders_of_a_projection_match(
    monkeypatch, in_width, heads, width, rate, aggregates_first
):
    monkeypatch.setattr(attention, "_should_aggregate_first", lambda *_: aggregates_first)
    x, weight, bias = noise(in_width, 50).T, noise(in_width, heads, width) / 9, noise(heads, width)
    inputs = [*(y.requires_grad_() for y in (x, weight, bias)), *make_inputs(HUBS, heads, 1)[1:]]
    values = torch.einsum("ui,ihw->uhw", x.double(), weight.double())
    expected = attend_densely(HUBS, values, *inputs[3:], 0.2, rate, 5) + bias
    assert_same_function(attend_projected(HUBS, *inputs, 0.2, rate, 5), expected, inputs)


@pytest.mark.parametrize(("heads", "width"), [(0, 3), (2, 0)])
def test_attention_accepts_empty_dimensions(heads, width):
    inputs = make_inputs(HUBS, heads, width)
    assert_same_function(attend(HUBS, *inputs), attend_densely(HUBS, *inputs), inputs)


def test_attention_dropout_keeps_the_expected_fraction_and_depends_on_the_key():
    matrix, scores = make_matrix([1] * 4000, 1), torch.zeros(4000, 2)
    first, second = (
        attend(matrix, torch.ones(1, 2, 1), scores[:1], scores, 0.2, 0.75, key) for key in (1, 2)
    )
    assert first.unique().tolist() == [0, 4]
    counts = first.flatten().gt(0).long().bincount()
    assert fits(counts, [0.75, 0.25]) and not fits(counts, [0.72, 0.28])
    assert not torch.equal(first, second) and not torch.equal(first[:, 0], first[:, 1])


@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_large_scores_do_not_overflow(offset):
    values, src_scores, dst_scores = make_inputs(HUBS, 2, 3)
    inputs = values, (4 * src_scores).round() + offset, dst_scores.round()
    assert_close(attend(HUBS, *inputs, 0.5), attend_densely(HUBS, *inputs, 0.5))


def test_a_nan_score_reaches_only_its_rows_and_head():
    values, src_scores, dst_scores = (tensor.detach() for tensor in make_inputs(HUBS, 2, 3))
    src_scores[7, 1] = torch.nan
    expected = torch.zeros(HUBS.shape[0], 2, dtype=torch.bool)
    expected[HUBS.entry_rows()[HUBS.indices == 7], 1] = True
    assert torch.equal(attend(HUBS, values, src_scores, dst_scores).isnan().any(2), expected)


@given(matrices(), st.sampled_from(WIDTHS))
def test_weighted_aggregation_and_its_gradients_match_dense_torch(matrix, width):
    weights = noise(matrix.num_entries, 2)[:, 0].requires_grad_()
    inputs = weights, noise(width, matrix.num_columns, seed=1).T.requires_grad_()
    expected = aggregate_densely(matrix, *inputs)
    assert_same_function(aggregate_weighted(matrix, *inputs), expected, inputs)


@pytest.mark.parametrize(
    ("function", "reference", "inputs"),
    [
        (attend, attend_densely, make_inputs(HUBS, 2, 3)),
        (aggregate_weighted, aggregate_densely, [noise(HUBS.num_entries) / 9, noise(50, 3)]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_output_may_be_modified_and_the_inputs_are_not(function, reference, inputs, dtype):
    inputs = [tensor.detach().to(dtype).contiguous().requires_grad_() for tensor in inputs]
    copies = [tensor.detach().clone() for tensor in inputs]
    actual, expected = (f(HUBS, *inputs).add_(1).relu_() for f in (function, reference))
    assert actual.dtype == dtype
    assert_same_function(actual, expected, inputs)
    # The gradient of a sum is expanded from one element.
    gradients = (torch.autograd.grad(f(HUBS, *inputs).sum(), inputs) for f in (function, reference))
    for pair in zip(*gradients, strict=True):
        assert_close(*pair)
    assert all(map(torch.equal, inputs, copies))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"values": torch.ones(50, 6)}, r"values must have the shape \[50, heads, width\]"),
        ({"values": torch.ones(49, 2, 3)}, r"got \[49, 2, 3\]"),
        ({"values": torch.ones(50, 2, 3).long()}, "floating-point"),
        ({"values": torch.ones(50, 2, 3, device="meta")}, "device cpu, got meta"),
        ({"src_scores": torch.ones(50, 3)}, r"src_scores must have the shape \[50, 2\]"),
        ({"dst_scores": torch.ones(50, 2)}, r"dst_scores must have the shape \[37, 2\]"),
        ({"dropout_rate": 1.0}, "dropout_rate"),
    ],
)
def test_invalid_attention_arguments_are_rejected(changes, message):
    arguments = dict(
        zip(["values", "src_scores", "dst_scores"], make_inputs(HUBS, 2, 3), strict=True)
    )
    with pytest.raises(PluginError, match=message):
        attend(HUBS, **arguments | changes)


def test_invalid_weighted_aggregation_arguments_are_rejected():
    with pytest.raises(PluginError, match="edge_weights must have the shape"):
        aggregate_weighted(HUBS, torch.ones(3), torch.ones(50, 2))
    with pytest.raises(PluginError, match="x must have the shape"):
        aggregate_weighted(HUBS, torch.ones(HUBS.num_entries), torch.ones(49, 2))


def test_attention_is_loaded_only_on_demand():
    script = (
        "import sys, harness.kernels.cpu, harness.kernels.attention\n"
        "assert 'harness.kernels.cpu.attention' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    with torch.inference_mode():
        load_attention(CPU)
    assert "harness.kernels.cpu.attention" in sys.modules


@pytest.mark.parametrize(("in_width", "width"), [(100, 64), (150, 70)])
def test_aggregating_first_over_many_blocks_with_a_sparse_gradient(monkeypatch, in_width, width):
    matrix, results = make_matrix([3, 0, 7] * 111, 400), []
    x, weight = noise(400, in_width), noise(in_width, 2, width) / 9
    inputs = [x.requires_grad_(), weight.requires_grad_(), *make_inputs(matrix, 2, 1)[1:]]
    gradient = (noise(333, 2, width, seed=4) - 0.7).relu()
    for order in (False, True):
        monkeypatch.setattr(attention, "_should_aggregate_first", lambda *_, order=order: order)
        output = attend_projected(matrix, x, weight, None, *inputs[2:])
        results.append([output, *torch.autograd.grad(output, inputs, gradient)])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
