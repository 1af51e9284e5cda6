import sys

import pytest
import torch
from sklearn.metrics import average_precision_score

from harness.tasks.metrics import compute_link_score


def evaluate_with_ogb(name, positives, negatives, k=None):
    sys.modules["outdated"] = None  # or importing ogb checks its version over the network
    from ogb.linkproppred import Evaluator

    evaluator = Evaluator(name)
    evaluator.K = k
    return evaluator.eval({"y_pred_pos": positives, "y_pred_neg": negatives})


def draw_tied_logits(*shape, mean=0):
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.randn(*shape, generator=generator) + mean).round(decimals=1)


POSITIVES = draw_tied_logits(200, mean=1)


@pytest.mark.parametrize("k", [1, 20, 60, 61])
def test_hits_against_shared_negatives_equal_ogb(k):
    negatives = draw_tied_logits(60)
    (expected,) = evaluate_with_ogb("ogbl-collab", POSITIVES, negatives, k).values()
    assert compute_link_score(f"hits@{k}", POSITIVES, negatives) == pytest.approx(100 * expected)


@pytest.mark.parametrize("metric", ["mrr", "hits@1", "hits@3", "hits@10"])
def test_ranks_against_own_negatives_equal_ogb(metric):
    negatives = draw_tied_logits(200, 40)
    expected = evaluate_with_ogb("ogbl-citation2", POSITIVES, negatives)[f"{metric}_list"].mean()
    assert compute_link_score(metric, POSITIVES, negatives) == pytest.approx(100 * float(expected))


def test_mrr_and_curves_against_shared_negatives_equal_the_references():
    negatives = draw_tied_logits(60)
    ranks = evaluate_with_ogb("ogbl-citation2", POSITIVES, negatives.expand(200, -1))
    expected = {
        "mrr": float(ranks["mrr_list"].mean()),
        "roc-auc": evaluate_with_ogb("ogbl-vessel", POSITIVES, negatives)["rocauc"],
        "average-precision": average_precision_score(
            [1] * 200 + [0] * 60, torch.cat([POSITIVES, negatives])
        ),
    }
    actual = {metric: compute_link_score(metric, POSITIVES, negatives) / 100 for metric in expected}
    assert actual == pytest.approx(expected)
