import pytest

import harness


@pytest.mark.parametrize("name", ["mine", "my-sampler", "2hop", "method", "class", "batch.py"])
def test_any_valid_name_gives_a_plugin_of_that_name(name, tmp_path):
    path = harness.new_method(name, tmp_path)
    assert name.removesuffix(".py") in list(harness.list_methods([path]).method)


@pytest.mark.parametrize("name", ["gcn", "all", "../up", "a:b", ""])
def test_a_bad_or_taken_name_writes_nothing(name, tmp_path):
    with pytest.raises(harness.UsageError):
        harness.new_method(name, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_an_existing_file_is_kept(tmp_path):
    (tmp_path / "mine.py").write_text("my work")
    with pytest.raises(harness.UsageError, match="exists"):
        harness.new_method("mine", tmp_path)
    assert (tmp_path / "mine.py").read_text() == "my work"
