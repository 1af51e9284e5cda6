import pandas as pd
import pytest

import harness
from tests.commands import ROOT


def test_a_finished_run_is_repeated_once_for_its_model(tmp_path, pets, capsys):
    plugin = ROOT / "examples" / "gat.py"
    options = {"seeds": 1, "epochs": 3, "plugins": plugin, "out": tmp_path}
    first = harness.run(pets, "gat", **options)
    assert not (tmp_path / "models").exists()
    pd.testing.assert_frame_equal(harness.run(pets, "gat", save_model=True, **options), first)
    assert f"1 of 1 runs are in {tmp_path / 'models'}" in capsys.readouterr().err
    (model,) = (tmp_path / "models").iterdir()
    written = model.stat().st_mtime_ns
    harness.run(pets, "gat", save_model=True, **options)
    assert model.stat().st_mtime_ns == written

    with pytest.raises(harness.UsageError, match="--plugin"):
        harness.predict(tmp_path, pets)
    test = harness.data.make_split(pets, "random").test
    classes = harness.predict(tmp_path, pets, plugins=plugin)["class"][test]
    right = classes == [pets.class_names[label] for label in pets.labels[test]]
    assert 100 * right.mean() == pytest.approx(first["test_score"][0])
