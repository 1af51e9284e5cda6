import sys
import tomllib

import numpy as np
import pytest

import harness
from harness.cli import main
from harness.data import make_split, open_stored
from harness.scaffold import new_method
from harness.sweep.api import expand_request
from harness.sweep.experiment import expand_experiment
from harness.sweep.grid import create_run_specs
from harness.sweep.machine import choose_hardware
from tests.commands import ROOT
from tests.in_process import InProcess

EXPERIMENT = """
datasets = "demo"
seeds = 2

[protocol]
epochs = 2
lr = [0.1, 0.2]

[[runs]]
name = "fan-out"
methods = ["mlp", "graphsage", "graphsage:fanouts=7"]
settings.fanouts = ["4/2", 3]

[[runs]]
methods = "sgc"
seeds = [5]
split = "random"
protocol.lr = 0.3
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "e.toml").write_text(EXPERIMENT)
    return tmp_path / "e.toml"


def list_runs(file, **options):
    return harness.run(experiment=file, dry_run=True, out=file.parent / "out", **options)


def run_command(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["gnn-harness", *map(str, arguments)])
    with pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code or 0, *capsys.readouterr()


def test_each_job_is_known_by_its_group_and_grid_point():
    points = expand_experiment(tomllib.loads(EXPERIMENT))
    assert [(p.name, p.protocol["lr"], p.settings.get("fanouts")) for p in points] == [
        *(("fan-out", lr, fanouts) for lr in (0.1, 0.2) for fanouts in ("4/2", 3)),
        ("", 0.3, None),
    ]
    first, last = (create_run_specs([points[i]], choose_hardware("cpu", 1)) for i in (0, -1))
    assert [spec.identity.settings for spec in first] == [
        {},
        {"fanouts": [4, 2]},
        {"fanouts": [7]},
    ] * 2
    (run,) = (spec.identity for spec in last)
    assert (run.seed, run.split, run.protocol) == (5, "random", {"epochs": 2, "lr": 0.3})


def test_a_run_that_several_points_share_is_listed_once_and_seeds_are_outermost(file):
    runs = list_runs(file)
    assert runs.method.value_counts().to_dict() == {"graphsage": 12, "mlp": 4, "sgc": 1}
    assert runs.seed.is_monotonic_increasing


def test_the_manuals_example_has_the_runs_that_it_says(file):
    manual = (ROOT / "docs/experiments.md").read_text("utf-8")
    file.write_text(manual.split("```toml")[1].split("```")[0])
    assert f"these {len(list_runs(file))} runs" in manual


def test_options_replace_values_but_methods_and_data_sets_pick(file):
    runs = list_runs(file, methods=["mlp", "sgc"], datasets="demo", seeds=1, lr=0.5)
    assert list(runs.method) == ["mlp", "sgc"]
    assert (set(runs.protocol), set(runs.seed)) == ({"epochs=2,lr=0.5"}, {0})
    for options, words in [
        ({"methods": "gcn"}, "no run has the method gcn; pick from mlp, graphsage, sgc"),
        ({"datasets": "cora"}, "no run has the data set cora"),
        ({"methods": "sgc:k=3"}, "give no settings"),
    ]:
        with pytest.raises(harness.UsageError, match=words):
            list_runs(file, **options)


def test_several_layers_give_a_grid_of_methods_and_layers(file, monkeypatch, capsys):
    arguments = "run --method gcn --method labor --layer gcn --layer sage --seeds 1 --dry-run"
    _, lines, _ = run_command(monkeypatch, capsys, *arguments.split())
    assert [tuple(line.split()[-2:]) for line in lines.splitlines()] == [
        (method, f"layer={layer}") for layer in ("gcn", "sage") for method in ("gcn", "labor")
    ]


def test_the_default_run_has_the_exact_baseline_of_each_layer_in_use(tmp_path):
    def list_baselines(**options):
        runs = harness.run(seeds=1, dry_run=True, out=tmp_path, **options)
        return list(runs[runs.method == "gcn"].protocol)

    assert list_baselines() == ["", "layer=sage", "layer=gcn:late_dropout=true"]
    assert list_baselines(layer="gcn") == ["layer=gcn"]
    assert list_baselines(methods="graphsage") == []


def test_options_fill_in_what_the_file_leaves_open(file):
    file.write_text("settings.k = [1, 3]\nseeds = 1")
    runs = list_runs(file, methods="sgc:batch_size=9")
    assert list(runs.settings) == ["k=1,batch_size=9", "k=3,batch_size=9"]


def test_paths_are_relative_to_the_file_and_it_may_come_from_windows(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    new_method("mine", home)
    np.savez(home / "a.npz", x=np.eye(30), y=np.arange(30) % 2, edge_index=[[0], [1]])
    harness.import_graph(home / "graph", arrays=home / "a.npz")
    text = 'datasets = "graph"\r\nplugins = "mine.py"\r\nmethods = "mine"\r\nseeds = 1\r\n'
    (home / "e.toml").write_bytes(text.encode("utf-8-sig"))
    monkeypatch.chdir(tmp_path)
    (run,) = harness.run(experiment="home/e.toml", dry_run=True).itertuples()
    assert (run.dataset, run.method) == ("graph", "mine")


def test_a_dry_run_writes_nothing_and_knows_what_is_done(file, monkeypatch, capsys):
    executor, out = InProcess(monkeypatch), file.parent / "out"
    status, lines, stderr = run_command(monkeypatch, capsys, "run", file, "--dry-run", "--out", out)
    assert (status, lines.count("to run"), out.exists(), executor.jobs) == (0, 17, False, [])
    assert "demo (synthetic)" in lines and "graphsage:fanouts=4/2  epochs=2,lr=0.1" in lines
    assert stderr == "0 of 17 runs are done; 17 to run\n"

    status, table, _ = run_command(
        monkeypatch, capsys, "run", file, "--method", "sgc", "--out", out
    )
    assert status == 0 and "sgc" in table and "graphsage" not in table
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    assert list(list_runs(file).query("status == 'ok'").method) == ["sgc"]
    assert {path: path.stat().st_mtime_ns for path in out.rglob("*")} == before


def test_no_default_of_the_command_replaces_a_value_of_the_file(file, monkeypatch, capsys):
    file.write_text('methods = "sgc"\ntuning = "9 trials"\nprotocol.placement = "host"')
    status, lines, _ = run_command(monkeypatch, capsys, "run", file, "--dry-run")
    assert status == 0 and lines.count("placement=host") == 3


def test_a_split_seed_gives_every_run_that_seeds_split():
    points = expand_request("demo", "mlp", split="random", split_seed=4)
    expected = make_split(harness.load_dataset("demo"), "random", 4)
    for spec in create_run_specs(points, choose_hardware("cpu", 1)):
        split = make_split(
            open_stored(spec.data_directory), spec.identity.split, spec.identity.seed
        )
        assert spec.identity.dataset == "demo@random-4"
        assert all(map(np.array_equal, split.parts.values(), expected.parts.values()))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("method = 'gcn'", "unknown key 'method'; did you mean 'methods'"),
        ("seeds = '3'", "seeds must be a count"),
        ("seeds = true", "seeds must be a count"),
        ("seeds = 0", "seeds=0"),
        ("seeds = 1000000000", "limit is 100,000 runs"),
        ("seeds = 20000", "runs; one command takes 1 to 100,000"),
        pytest.param(
            "".join(f"protocol.{key} = {[*range(1, 464)]}\n" for key in ("epochs", "hidden", "lr")),
            "99,252,847 grid points; one command takes 1 to 10,000",
            id="large-grid",
        ),
        pytest.param("a = " + "[" * 100_000 + "]" * 100_000, "limit of 32", id="deep-array"),
        pytest.param("a." * 100_000 + "a = 1", "limit of 32", id="deep-key"),
        pytest.param("a." * 100 + "a = 1", "limit of 32", id="nested-key"),
        ("methods = []", "methods must be"),
        ("inductive = 'yes'", "inductive must be true or false"),
        ("split_seed = -1", "split_seed=-1"),
        ("datasets = 'corra'", "did you mean 'cora'"),
        ("datasets = './absent'", "absent is not a directory"),
        ("[runs]\nseeds = 1", "runs must be [[runs]] tables"),
        ("[[runs]]\n[[runs]]\nmetrics = 'x'", "[[runs]] 2: unknown key 'metrics'"),
        ("[[runs]]\nname = 'a'\nmethods = 'gnc'", "[[runs]] 'a': unknown method 'gnc'"),
        ("[protocol]\nlr = [0.1, 'fast']", "[protocol] lr must be a number, not 'fast'"),
        ("[protocol]\nlr = []", "protocol.lr is an empty grid"),
        ("[protocol]\nlr = {low = 1}", "lr must be a number"),
        ("[protocol]\nseeds = 3", "seeds is under [protocol]; move it above"),
        ("[settings]\nlr = 0.1", "belongs under [protocol]"),
        ("[settings]\nfanout = 3", "did you mean 'fanouts'"),
        ("[settings]\nk = -1", "[settings] sgc: k=-1"),
        ("[[runs]]\nmethods = 'gcn'\nsettings.k = 1", "[[runs]] 1: [settings] unknown setting 'k'"),
        ("methods = gcn", "not valid TOML"),
        ("seeds = 1".encode("utf-16"), "not UTF-8"),
        (None, "cannot read"),
    ],
)
def test_a_mistake_gets_one_line_that_names_the_file(text, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if text is not None:
        (tmp_path / "e.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    status, out, error = run_command(monkeypatch, capsys, "run", "e.toml")
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert "e.toml" in error and words in error, error
    assert not (tmp_path / "runs").exists()
