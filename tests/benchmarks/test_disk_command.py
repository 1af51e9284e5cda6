from benchmarks.disk.__main__ import main
from tests.in_process import InProcess


def test_it_prints_the_growth_and_labels_the_projection(monkeypatch, tmp_path, capsys):
    InProcess(monkeypatch)
    monkeypatch.setattr("benchmarks.disk.__main__.METHODS", ("sgc",))
    main(["--directory", str(tmp_path), "--fractions", "2e-5", "4e-5"])
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| sgc")]
    _, large, growth, projection = (line.strip("| ").split(" | ") for line in lines)
    assert growth[1] == "growth (graph: x2)" and "projection" in projection[1]
    assert (large[2], projection[2]) == ("1", "25,000")  # Steps
