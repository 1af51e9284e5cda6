"""The blocks' variance against its closed forms, and the measurement of errors."""

import numpy as np
import pandas as pd
import pytest
import torch

from harness import Rng
from harness.audit.config import MethodConfig
from harness.audit.graphs import HUBS, IRREGULAR
from harness.audit.measuring import measure_errors
from harness.audit.moments import RowErrors
from harness.plugin.registry import Registry
from harness.training.protocol import Protocol

DRAWS = 3000
H, PAST = np.random.default_rng(0).normal(size=(2, IRREGULAR.nodes))


def create_config(spec, **protocol):
    return MethodConfig(Registry().select([spec])[0], Protocol(**protocol))


def has_variance(spec, variance):
    """Whether every row's squared error has the mean `variance(P)`, within 5 standard errors."""
    method = create_config(spec, layers=1).create_trainer(IRREGULAR.create_task()).method
    operator, rng = method.exact.to_scipy().toarray().astype(float), Rng(0)
    squares = np.zeros((DRAWS, IRREGULAR.nodes))
    for square in squares:
        [batch] = method.batches(method.train, rng)
        [block] = batch.blocks
        h = H if block.stale is None else H - PAST
        square[block.rows] = (block.weights.to_dense().numpy() @ h - operator[block.rows] @ h) ** 2
    slack = 5 * squares.std(0) / DRAWS**0.5 + 1e-6
    return bool((abs(squares.mean(0) - variance(operator)) <= slack).all())


def get_neighbour_variance(k, replace=False, h=H):
    def variance(operator):
        for row in operator:
            d = np.count_nonzero(row)
            spread = np.var(d * (row * h)[row != 0], ddof=1) if d > 1 else 0
            yield spread / k * max(1 - (1 if replace else k) / max(d, 1), 0)

    return lambda operator: np.array(list(variance(operator)))


def get_layer_variance(t, power, h=H):
    def variance(operator):
        q = np.linalg.norm(operator, axis=0) ** power
        return (operator**2 @ (h**2 * q.sum() / q.clip(1e-30)) - (operator @ h) ** 2) / t

    return variance


def get_independent_variance(k, h=H):
    def variance(operator):
        probability = np.minimum(k / np.maximum(np.count_nonzero(operator, axis=1), 1), 1)
        return (1 / probability - 1) * (operator**2 @ h**2)

    return variance


FASTGCN = "samples=8,precompute=false"
VRGCN = "vrgcn:neighbours=2,precompute=false"


# Each wrong sampler is unbiased too, so nothing but its variance gives it away.
@pytest.mark.parametrize(
    ("right", "variance", "wrong"),
    [
        ("graphsage:fanouts=2", get_neighbour_variance(2), "graphsage:fanouts=2,replace=true"),
        (
            "graphsage:fanouts=2,replace=true",
            get_neighbour_variance(2, True),
            "graphsage:fanouts=2",
        ),
        (f"fastgcn-uniform:{FASTGCN}", get_layer_variance(8, 0), f"fastgcn-is:{FASTGCN}"),
        (f"fastgcn-is:{FASTGCN}", get_layer_variance(8, 2), f"fastgcn-uniform:{FASTGCN}"),
        ("ladies:samples=8", get_layer_variance(8, 2), "ladies:samples=6"),
        (f"{VRGCN},estimator=ns", get_neighbour_variance(2), VRGCN),
        (VRGCN, get_neighbour_variance(2, h=H - PAST), f"{VRGCN},estimator=ns"),
        ("labor:fanout=2", get_independent_variance(2), "graphsage:fanouts=2"),
    ],
)
def test_the_variance_has_its_closed_form_and_another_samplers_has_not(right, variance, wrong):
    assert has_variance(right, variance)
    assert not has_variance(wrong, variance)


@pytest.mark.parametrize(("bias", "spread"), [(0.0, 1.0), (0.3, 1.0), (0.3, 0.0)])
def test_noise_is_not_mistaken_for_bias(bias, spread):
    exact, generator = torch.ones(4000, 5), torch.Generator().manual_seed(0)
    errors = RowErrors(exact)
    for _ in range(4):
        # Some rows occur twice in a draw with the same error, and some not at all.
        rows = torch.randperm(len(exact), generator=generator)[:3000]
        estimates = 1 + bias + spread * torch.randn(len(rows), 5, generator=generator)
        errors.add(torch.cat([rows, rows[:1000]]), torch.cat([estimates, estimates[:1000]]))
    found, variance = errors.estimate()
    assert found**2 == pytest.approx(bias**2, abs=0.02)
    assert variance == pytest.approx(spread**2, abs=0.04)


def test_the_full_batch_has_no_error_and_touches_the_whole_graph():
    measured = measure_errors(create_config("gcn"), IRREGULAR.create_task())
    assert (measured.pop("nodes_per_step"), measured.pop("edges_per_step")) == (12, 2 * (30 + 12))
    errors = [value for name, value in measured.items() if name.endswith(("bias", "variance"))]
    assert len(errors) == 12 and max(errors) < 1e-5


def test_mini_batches_alone_add_variance_to_the_gradient_only():
    measured = measure_errors(
        create_config("gcn-batched:batch_size=4"), IRREGULAR.create_task(), 16
    )
    assert measured["gradient_variance"] > 0.01
    assert max(measured[key] for key in ("logit_variance", "logit_bias", "gradient_bias")) < 1e-4


def test_empty_rows_have_their_closed_form():
    measured = measure_errors(
        create_config("fastgcn-uniform:samples=2"), IRREGULAR.create_task(), 64
    )
    lengths = IRREGULAR.create_task().train_view.graph.degrees.numpy() + 1
    assert measured["empty_row_share"] == pytest.approx(((1 - lengths / 12) ** 2).mean(), abs=0.06)


def test_history_lowers_the_variance_at_a_cost_in_edges():
    specs = ["vrgcn:estimator=ns", "vrgcn:neighbours=3", "vrgcn:neighbours=3,estimator=ns"]
    task = HUBS.create_task()
    fewer, kept, plain = (pd.Series(measure_errors(create_config(x), task, 16, 10)) for x in specs)
    assert 0 < kept.logit_variance < plain.logit_variance < fewer.logit_variance
    # History starts exact, and is stale after training.
    assert kept.initial_logit_variance < 1e-8 < kept.logit_variance
    assert kept.edges_per_step > plain.edges_per_step > fewer.edges_per_step
