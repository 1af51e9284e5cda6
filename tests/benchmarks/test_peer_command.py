"""What `tox -e peers` measures, and how it judges. No peer is installed here."""

import pytest

from benchmarks.peers import __main__ as command
from benchmarks.peers.environments import get_process_environment
from benchmarks.peers.report import MARKER, report, summarise
from benchmarks.peers.results import Results
from benchmarks.peers.rows import GRAPHSAGE_ROWS
from benchmarks.peers.sides.product import get_step_seconds
from harness.records import Curve, Hardware

HARDWARE = vars(Hardware("cpu", "A processor", 2, 8, "Linux"))


def results_of(names, **sides):
    """A side is its seconds, or its seconds with other fields."""
    results = Results(HARDWARE, quick=False, instruction_set="AVX2")
    for name in names:
        for side, given in sides.items():
            seconds, more = given if isinstance(given, tuple) else (given, {})
            found = {"seconds": [seconds], "versions": {}, "source": "now"} | more
            results.add(name, side.replace("_", "-"), found)
    return results


def test_the_ratio_is_against_the_fastest_peer_and_never_from_bfloat16():
    text = report(results_of(["sage-arxiv"], product=2, product_bfloat16=1, dgl=9, graphbolt=5))
    assert "| graphbolt: 5 s (n=1) | 2.50x | 3x **missed** |" in text
    assert "4x open: 1 of 3 rows" in text and "5.00x" not in text


def test_the_page_names_the_instruction_set_and_no_target():
    sides = {"product": (2, {"score": 70}), "dgl": (9, {"score": 71}), "dgl_tuned": 5}
    text = summarise(results_of(["run-sage-amazon-computers"], **sides))
    assert "| 2 s | dgl: 9 s | 4.50x | 2.50x | 70.0/71.0 |" in text
    assert "AVX2" in text and "met" not in text.split() and "missed" not in text


def test_a_peer_that_tuning_slows_keeps_its_better_time():
    text = report(results_of(GRAPHSAGE_ROWS, product=1, dgl=1.5, dgl_tuned=8))
    assert "| GraphSAGE steps | tuned | 1.50x | 2x **missed** |" in text


@pytest.mark.parametrize(("inside", "verdict"), [(4.8, "3x met"), (4.7, "3x **missed**")])
def test_a_fast_partition_must_keep_the_edges(inside, verdict):
    sides = {"product": (1, {"score": inside}), "dgl": (9, {"score": 4}), "pyg": (99, {"score": 5})}
    assert verdict in report(results_of(["partition"], **sides))


def test_a_resumed_file_repeats_failures_and_a_changed_product():
    results = results_of(["fastgcn"], product=1, dgl=2, dgl_tuned=2, pyg=9)
    assert list(results.pending("fastgcn", [], False, "now")) == ["floor"]
    results.add("fastgcn", "dgl", {"error": "exit status 1"})
    pending = list(results.pending("fastgcn", [], False, "later"))
    assert pending == ["product", "dgl", "pyg-tuned", "floor"]
    assert "**dgl failed on fastgcn**" in report(results)


def test_a_peer_is_named_while_it_is_absent():
    results = results_of(["sgc"], product=1, dgl=2, dgl_tuned=2)
    assert list(results.pending("sgc", ["dgl"], False, "now")) == []
    assert list(results.pending("sgc", [], False, "now")) == ["pyg"]
    assert "pyg was not run on: sgc" in report(results)


def test_rounds_take_turns_and_pool_their_times():
    results, taken = results_of(["sage-arxiv"], product=1, dgl=4, pyg=5, dgl_tuned=3), []
    for side in results.pending_rounds("sage-arxiv", [], 3):
        taken.append(side)
        results.add_round("sage-arxiv", side, {"seconds": [8 if side == "dgl" else 2]})
    # A slow round of the fastest peer lets the next one catch up.
    assert taken[:3] == ["product", "dgl", "dgl-tuned"] and "pyg" in taken[3:]
    assert results.get("sage-arxiv", "product")["seconds"] == [1, 2, 2]
    assert "product" not in results.pending_rounds("sage-arxiv", [], 3)


def test_only_a_tuned_side_gets_a_tuning_variable(monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "mine")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert not {"GLIBC_TUNABLES", "OMP_NUM_THREADS"} & get_process_environment("product").keys()
    assert "hugetlb" in get_process_environment("dgl-tuned")["GLIBC_TUNABLES"]


def test_a_step_leaves_out_preparation_and_the_untimed_epochs():
    curve = Curve(epoch=[1, 2, 3, 4], steps=[5, 10, 15, 20], seconds=[100, 150, 160, 180])
    assert get_step_seconds(curve, 2) == [2, 4]
    with pytest.raises(RuntimeError, match="after every epoch"):
        get_step_seconds(Curve(epoch=[2, 4], steps=[10, 20], seconds=[1, 2]), 1)


def test_the_product_is_measured_once(tmp_path, capsys):
    options = f"--quick --only vrgcn --side product --repeats 2 --no-score --home {tmp_path}"
    options += " --rounds 2"
    assert command.main(options.split()) == 0
    assert "toy graphs" in capsys.readouterr().out
    first = Results.read(tmp_path / "quick.json")
    assert len(first.get("vrgcn", "product")["seconds"]) == 4
    assert command.main(options.split()) == 0
    assert Results.read(tmp_path / "quick.json") == first


@pytest.mark.parametrize("options", ["--only sgx", "--repeats 0", "--report", "--quick --publish"])
def test_a_mistake_exits_with_2(tmp_path, options):
    with pytest.raises(SystemExit, match="2"):
        command.main([*options.split(), "--home", str(tmp_path)])


def test_the_page_shows_the_published_file(tmp_path, monkeypatch):
    page = command.PAGE.read_text("utf-8")
    if command.PUBLISHED.exists():
        assert page.partition(MARKER)[2].strip() == summarise(Results.read(command.PUBLISHED))
    monkeypatch.setattr(command, "PAGE", tmp_path / "speed.md")
    monkeypatch.setattr(command, "PUBLISHED", tmp_path / "measured.json")
    command.PAGE.write_text(page, "utf-8")
    (results := results_of(["sgc"], product=1, dgl=3)).save(tmp_path / "results.json")
    command.main(["--report", "--publish", "--home", str(tmp_path)])
    expected = f"{page.partition(MARKER)[0]}{MARKER}\n\n{summarise(results)}\n"
    assert command.PAGE.read_text("utf-8") == expected
    assert Results.read(command.PUBLISHED) == results
