from dataclasses import replace

import pandas as pd

import harness


def test_a_data_set_named_like_a_formula_stays_text(tmp_path):
    dataset = replace(harness.load_dataset("demo"), name="=1+1")
    harness.run_audit("mlp", dataset, workers=0, progress=False, out=tmp_path)
    assert list(pd.read_csv(tmp_path / "audit.csv").dataset) == ["'=1+1"]
