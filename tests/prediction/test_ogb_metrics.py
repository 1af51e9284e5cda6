import sys

import pytest
import torch

from harness.data.published import PUBLISHED
from harness.tasks.metrics import compute_score


@pytest.mark.parametrize(
    ("name", "width"), [("ogbn-arxiv", 40), ("ogbn-products", 47), ("ogbn-proteins", 112)]
)
def test_scores_equal_the_official_evaluators(name, width):
    sys.modules["outdated"] = None  # or importing ogb checks its version over the network
    from ogb.nodeproppred import Evaluator

    torch.manual_seed(0)
    logits = torch.randn(500, width).round(decimals=1)  # with ties
    noisy = logits + torch.randn(500, width)
    if name == "ogbn-proteins":
        labels = (noisy > 1).float()
        labels[:, 0] = 0  # a task with one outcome is left out
        given = {"y_true": labels, "y_pred": logits}
    else:
        labels = noisy.argmax(1)
        given = {"y_true": labels[:, None], "y_pred": logits.argmax(1, keepdim=True)}
    (official,) = Evaluator(name).eval(given).values()
    assert compute_score(PUBLISHED[name].metric, logits, labels) == pytest.approx(
        100 * official, abs=1e-9
    )
