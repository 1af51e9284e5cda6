"""Guards the results version: a change to any of these runs must raise it.

After raising RESULTS_VERSION, run `python -m tests.training.test_golden_losses`.
"""

import json
from pathlib import Path

import pytest

from harness.records import RESULTS_VERSION
from harness.training.loop import fit_model
from tests.trainers import PROTOCOL, VARIANTS, create_trainer, small

GOLDEN_PATH = Path(__file__).with_name("golden_losses.json")
DEFAULTS = dict.fromkeys(PROTOCOL.keys() - {"layers", "norm"}) | {"epochs": 10}
CASES = {spec: (spec, {}) for spec in VARIANTS} | {
    "until convergence": ("gcn", {"epochs": None}),
    "sparse, inductive": ("graphsage", {"dataset": small(sparse=True), "inductive": True}),
    "gat": ("gas", {"layer": "gat:attention_dropout=0.3", "activation": "elu", "norm": "layer"}),
    "gcnii": ("labor", {"layer": "gcnii", "layers": 3}),
    "residual, head": ("ladies", {"residual": True, "linear_head": True, "norm": "batch"}),
    "balanced": ("mlp", {"balance_classes": True}),
}


def compute_fingerprint(case, **changes):
    spec, options = CASES[case]
    trainer = create_trainer(spec, **DEFAULTS | options | changes)
    fit = fit_model(trainer)
    losses = fit.validator.get_curve().loss
    return [losses[0], losses[:10][-1], trainer.steps, fit.valid_score]


def load_golden():
    return json.loads(GOLDEN_PATH.read_text("utf-8"))


@pytest.mark.parametrize("case", CASES)
def test_results_change_only_with_the_results_version(case):
    golden = load_golden()
    assert golden["results_version"] == RESULTS_VERSION
    assert compute_fingerprint(case) == pytest.approx(golden["cases"][case], rel=3e-4)


@pytest.mark.parametrize("change", [{"lr": 0.0102}, {"dropout": 0.48}, {"seed": 1}])
def test_a_small_change_is_detected(change):
    expected = load_golden()["cases"]["gcn"]
    assert compute_fingerprint("gcn", **change) != pytest.approx(expected, rel=3e-4)


if __name__ == "__main__":
    stored = load_golden()
    # Within one version, only new cases are added.
    kept = stored["cases"] if stored["results_version"] == RESULTS_VERSION else {}
    lines = [f'  "{case}": {kept.get(case) or compute_fingerprint(case)}' for case in CASES]
    body = ",\n".join(lines)
    GOLDEN_PATH.write_text(f'{{"results_version": {RESULTS_VERSION}, "cases": {{\n{body}\n}}}}\n')
