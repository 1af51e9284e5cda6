"""Paired comparisons of the methods' sampling variances."""

from itertools import permutations
from math import comb

import numpy as np
from pandas import DataFrame

from harness.audit.measuring import INITIAL_PREFIX
from harness.audit.moments import CONFIDENCE, estimate_mean
from harness.audit.reference import OWN_MODEL

# Rows that agree in these columns were measured at the same weights, on the same targets.
GROUP_COLUMNS = [
    *("dataset_digest", "reference_model", "layers", "seed", "shared_batch_size"),
    *("node_budget", "edge_budget", "versions"),
]


def list_groups(frame: DataFrame, prefix: str = "") -> list[DataFrame]:
    """Return each set of two or more comparable rows. A method that samples nothing is in none."""
    is_shared = (frame["reference_model"] != OWN_MODEL) & frame["shared_batch_size"].notna()
    rows = frame[is_shared & (frame[f"{prefix}sampling_variance"] > 0)]
    groups = rows.groupby(GROUP_COLUMNS, dropna=False, sort=False)
    return [group for _, group in groups if len(group) > 1]


def rank_variances(frame: DataFrame) -> DataFrame:
    """Fill in `lower_variance_than` and `variance_winner`, at both sets of weights."""
    frame = frame.copy()
    for prefix in ("", INITIAL_PREFIX):
        beaten_column, winner_column = f"{prefix}lower_variance_than", f"{prefix}variance_winner"
        frame[beaten_column], frame[winner_column] = "", False
        for group in list_groups(frame, prefix):
            for index, labels in _list_beaten_labels(group, prefix).items():
                frame.loc[index, beaten_column] = " ".join(labels)
                frame.loc[index, winner_column] = len(labels) == len(group) - 1
    return frame


def is_significantly_lower(first: np.ndarray, second: np.ndarray, confidence: float) -> bool:
    """The samples are paired by draw, as far as both go."""
    count = min(len(first), len(second))
    return count > 1 and sum(estimate_mean(first[:count] - second[:count], confidence)) < 0


def _list_beaten_labels(group: DataFrame, prefix: str) -> dict[int, list[str]]:
    confidence = 1 - (1 - CONFIDENCE) / comb(len(group), 2)  # Bonferroni's correction.
    texts = group[f"{prefix}variance_samples"]
    samples = {index: np.array(texts[index].split(), dtype=float) for index in group.index}
    # Shrinking an estimate lowers its variance, so a lead must survive adding the squared bias.
    errors = group[f"{prefix}sampling_variance"] + group[f"{prefix}gradient_bias"] ** 2
    beaten: dict[int, list[str]] = {index: [] for index in samples}
    for a, b in permutations(samples, 2):
        if errors[a] < errors[b] and is_significantly_lower(samples[a], samples[b], confidence):
            beaten[a].append(group["label"][b])
    return beaten
