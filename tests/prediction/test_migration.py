"""Models that release 0.2.2 saved give the probabilities that it gave."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import harness

FIXTURES = Path(__file__).with_name("version1")


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("layers/*.safetensors")), ids=lambda p: p.stem
)
def test_a_model_of_0_2_2_predicts_as_it_did(path):
    actual = harness.predict(path, FIXTURES / "synthetic-pets", "probabilities")
    expected = pd.read_csv(path.with_suffix(".csv"))
    np.testing.assert_allclose(actual.drop(columns="id"), expected.drop(columns="id"), atol=1e-5)
