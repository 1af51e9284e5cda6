import json
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytest
import torch

from harness import UsageError, setting
from harness.plugin.settings import get_settings, parse_settings


@dataclass
class Example:
    batch_size: int = setting(4, "", low=1)
    rate: float | None = setting(0.5, "", low=0, below=1)
    fanouts: tuple[int, ...] = setting((2,), "", low=1)
    kind: Literal["mean", "pool"] = "mean"
    flag: bool = False


@pytest.mark.parametrize(
    ("key", "given", "value"),
    [
        ("batch-size", "12", 12),
        ("batch_size", np.int64(3), 3),
        ("rate", "1e-2", 0.01),
        ("rate", 0, 0.0),
        ("rate", "auto", None),
        ("fanouts", "15/10/5", (15, 10, 5)),
        ("fanouts", [3, 2], (3, 2)),
        ("fanouts", 3, (3,)),
        ("kind", "pool", "pool"),
        ("flag", "False", False),
        ("flag", "on", True),
    ],
)
def test_values_are_typed(key, given, value):
    parsed = parse_settings(Example, {key: given}, "")[key.replace("-", "_")]
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize(
    ("key", "given", "message"),
    [
        ("batchsize", 1, "did you mean 'batch_size'"),
        ("batch_size", 1.5, "must be a whole number"),
        ("batch_size", True, "must be a whole number"),
        ("batch_size", None, "must be a whole number"),
        ("batch_size", "0", "the least is 1"),
        ("batch_size", 2**63, "must be below"),
        ("rate", "1", "must be below 1"),
        ("rate", "nan", "must be a number"),
        ("fanouts", "5/0", "fanouts=0 is impossible"),
        ("fanouts", "5/", "must be a whole number"),
        ("kind", "poll", "did you mean 'pool'"),
        ("flag", "maybe", "true or false"),
    ],
)
def test_bad_values_are_named(key, given, message):
    with pytest.raises(UsageError, match=f"^example: .*{message}"):
        parse_settings(Example, {key: given}, "example: ")


def test_settings_are_plain_json():
    changed = get_settings(Example(torch.tensor(9), fanouts=(np.int64(1), 2)), changed_only=True)
    assert json.dumps(changed) == '{"batch_size": 9, "fanouts": [1, 2]}'
