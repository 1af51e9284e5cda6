import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import harness
from harness.data import load_dataset
from harness.data.store import write_stored
from harness.records import Store
from tests.commands import ROOT, gnn_harness
from tests.data import raw_layouts
from tests.in_process import InProcess

STUDY = """
datasets = "towns"
seeds = 10
protocol = { epochs = 12, hidden = 8, lr = 0.1 }
study = { title = "Towns & <b>", source = "nowhere", deviations = ["It is small."] }

[[runs]]
name = "Edges"
methods = "sgc"

[[runs]]
name = "No edges"
methods = "sgc:k=0"

[[scores]]
table = "Table 1"
select = { runs = "Edges" }
published = { towns = 80 }
sd = { towns = 10 }
findings = { towns = "Never shown." }

[[scores]]
table = "Table 1"
select = { runs = "No edges" }
published = { towns = 99 }
findings = { towns = "The features are noisy." }

[[scores]]
table = "Table 2"
select = { runs = "No edges" }
published = { towns = 1 }
claim = "Edges help"

[[claims]]
text = "Edges help"
quantity = "test_score"
a = { k = 2 }
relation = "above"
b = { k = 0 }
margin = 5

[[claims]]
text = "Edges take time"
quantity = "training_s"
a = { k = 2 }
relation = "above"
b = { k = 0 }
published = { towns = [1234.5, 411.5] }

[[views]]
name = "curves"
title = "Curves"
select = { runs = "Edges" }
x = "epoch"
y = ["valid_score"]
"""
TABLES = ("table.md", "table.tex", "table.csv")


def write_study(directory, text=STUDY, synthetic=False):
    write_stored(
        replace(load_dataset("demo"), name="towns", synthetic=synthetic), directory / "towns"
    )
    (directory / "mine.toml").write_text(text)
    return directory / "mine.toml"


def reproduce(file, **options):
    return harness.reproduce(file, out=file.parent / "out", device="cpu", progress=False, **options)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    file = write_study(tmp_path_factory.mktemp("study"))
    with pytest.MonkeyPatch.context() as patch:
        InProcess(patch)
        return file, reproduce(file)


@pytest.fixture
def copied(finished, tmp_path):
    shutil.copytree(finished[0].parent, tmp_path, dirs_exist_ok=True)
    return tmp_path / "mine.toml"


def test_each_figure_and_claim_gets_its_verdict_from_the_records(finished):
    file, verdicts = finished
    assert list(verdicts.verdict[:4]) == ["reproduced", "lower", "claim holds", "holds"]
    runs = Store(file.parent / "out/mine").load()
    scores = [run.result.test_score for run in runs if run.settings["k"] == 2]
    assert (verdicts.ours[0], verdicts.seeds[0]) == (pytest.approx(np.mean(scores)), 10)
    assert verdicts.ours[3] == pytest.approx(verdicts.ours[0] - verdicts.ours[1])


def test_the_tables_show_deviations_the_findings_of_misses_and_times_as_ratios(finished):
    directory = finished[0].parent / "out/mine"
    text = (directory / "table.md").read_text("utf-8")
    for shown in ("Deviation: It is small.", "lower (note 1)", "features are noisy", "3.00x"):
        assert shown in text
    for hidden in ("Never shown", "1234", "<b>"):
        assert hidden not in text
    assert sorted(path.name for path in directory.glob("figures/*")) == ["curves.pdf", "curves.png"]


def test_a_claim_fails_on_a_method_that_ignores_its_edges(tmp_path, executor, monkeypatch):
    monkeypatch.setattr("gnn_harness_methods.sgc.SGC.inputs", lambda self, graph, x: x)
    verdicts = reproduce(write_study(tmp_path), seeds=5)
    assert list(verdicts.verdict[:4]) == ["too few seeds"] * 2 + ["claim fails", "fails"]


def test_one_diverged_seed_spoils_its_row_and_its_claims(copied, executor):
    executor.outcome = lambda job: job.create_failure("diverged", "")
    assert set(reproduce(copied, seeds=11).verdict) == {"diverged"}
    assert len(executor.jobs) == 2


def test_the_directory_alone_gives_the_same_tables_and_figures(finished, copied):
    directory = copied.parent / "out/mine"
    made = [*TABLES, "figures/curves.pdf", "figures/curves.png"]
    shutil.rmtree(copied.parent / "towns")
    for path in (copied, *(directory / name for name in made)):
        path.unlink()
    harness.render_study(directory)
    for name in made:
        assert (directory / name).read_bytes() == (
            finished[0].parent / "out/mine" / name
        ).read_bytes()


def test_thinning_keeps_drawn_curves_and_changes_no_table(copied, executor):
    directory = copied.parent / "out/mine"

    def read_state():
        lengths = {0: 0, 2: 0}
        for run in Store(directory).load():
            lengths[run.settings["k"]] += len(run.result.curve.epoch)
        return lengths, (directory / "table.md").read_bytes(), harness.format_table(directory)

    before, *tables = read_state()
    reproduce(copied, thin=True)
    after, *same = read_state()
    assert (executor.jobs, same, after[2]) == ([], tables, before[2])
    assert after[0] < before[0]


def test_a_quick_run_is_short_and_says_that_it_reproduces_nothing(tmp_path, executor):
    file = write_study(tmp_path, STUDY.replace("epochs = 12", "epochs = 5000"))
    assert set(reproduce(file, quick=True).verdict) == {"too few seeds"}
    assert [run.result.steps for run in Store(tmp_path / "out/mine").load()] == [30, 30]
    assert "A quick run" in (tmp_path / "out/mine/table.md").read_text("utf-8")
    with pytest.raises(harness.UsageError, match="one seed"):
        reproduce(file, quick=True, seeds=10)


def test_a_miss_without_a_finding_says_so(copied, executor):
    copied.write_text(STUDY.replace('findings = { towns = "The features are noisy." }', ""))
    assert list(reproduce(copied).finding[:2]) == ["", "No cause was found."]


def test_an_expensive_row_runs_only_on_request(copied, executor):
    copied.write_text(STUDY.replace("deviations =", "expensive = [{ k = 0 }], deviations ="))
    assert list(reproduce(copied).verdict[:4]) == ["reproduced"] + ["not run"] * 3
    assert "--expensive" in (copied.parent / "out/mine/table.md").read_text("utf-8")
    assert list(reproduce(copied, expensive=True).verdict[:2]) == ["reproduced", "lower"]


def test_a_synthetic_graph_fills_no_published_cell(tmp_path, executor):
    verdicts = reproduce(write_study(tmp_path, synthetic=True), seeds=2)
    assert list(verdicts.verdict[:3]) == ["not run"] * 3
    assert verdicts.ours[:3].isna().all() and verdicts.published[3:].isna().all()
    assert "towns (synthetic)" in (tmp_path / "out/mine/table.md").read_text("utf-8")


def test_a_published_graph_that_is_synthetic_fills_its_cells(tmp_path, executor, monkeypatch):
    entry = SimpleNamespace(nodes=load_dataset("demo").num_nodes)
    monkeypatch.setattr("harness.studies.running.PUBLISHED", {"towns": entry})
    verdicts = reproduce(write_study(tmp_path, synthetic=True), seeds=1)
    assert verdicts.ours[:3].notna().all() and verdicts.synthetic.all()


def test_absent_data_is_not_run_and_a_stand_in_runs_but_fills_no_cell(tmp_path, executor):
    file, data = write_study(tmp_path, STUDY.replace("towns", "reddit2")), tmp_path / "data"
    assert set(reproduce(file, data_dir=data).verdict) == {"not run"}
    assert executor.jobs == [] and not data.exists()
    (data / "Reddit2/raw").mkdir(parents=True)
    raw_layouts.graphsaint(data / "Reddit2")
    verdicts = reproduce(file, data_dir=data, seeds=1)
    assert len(executor.jobs) == 2
    assert list(verdicts.verdict[:3]) == ["not run"] * 3 and verdicts.ours[:3].isna().all()


def test_what_is_measured_beside_the_records(tmp_path, executor):
    text = """
    datasets = "towns"
    seeds = 1
    inductive = true
    methods = ["gcn", "clustergcn-vanilla:parts=3"]
    protocol = { epochs = 5, hidden = 8 }
    study = { title = "Measured", source = "nowhere" }
    """
    for quantity in ("gradient_variance", "label_entropy", "predicted_score", "test_score"):
        text += f"""
        [[claims]]
        text = "{quantity}"
        quantity = "{quantity}"
        a = {{ method = "gcn" }}
        relation = "above"
        b = {{ method = "clustergcn-vanilla" }}
        """
    gaps = reproduce(write_study(tmp_path, text)).set_index("row").ours
    assert gaps.gradient_variance < 0 < gaps.label_entropy
    # An inductive run never saw the test nodes, so deleting them changes only its validation.
    assert gaps.predicted_score == pytest.approx(gaps.test_score, abs=3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"Edges" }\npub', '"Egdes" }\npub', "no runs match"),
        ('select = { runs = "Edges" }\npub', "select = {}\npub", "several match"),
        ("b = { k = 0 }\nmargin", "b = {}\nmargin", "two distinct sides"),
        ('"test_score"', '"test"', "test_score"),
        ('"above"', '"over"', "one of above"),
        ("margin = 5", 'margin = "5"', "must be a number"),
        ("margin = 5", "margn = 5", "margin"),
        ('claim = "Edges help"', 'claim = "Edges hurt"', "claim"),
        ("deviations =", "expensive = [{ k = 9 }], deviations =", "no runs match"),
        ("411.5", "0", "above 0"),
        ('name = "curves"', 'name = "../curves"', "fit for a file"),
        ('source = "nowhere", ', "", "needs the key source"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(tmp_path, executor, old, new, message):
    with pytest.raises(harness.UsageError, match=rf"mine\.toml.*{message}"):
        reproduce(write_study(tmp_path, STUDY.replace(old, new, 1)))
    assert not (tmp_path / "out").exists()


def test_the_command_runs_the_manuals_study_and_one_without_data(tmp_path):
    manual = (ROOT / "docs/reproduce.md").read_text("utf-8")
    (tmp_path / "mine.toml").write_text(re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)[0])
    run = gnn_harness("reproduce", "mine.toml", "ogb", "--data-dir", "none", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert re.search(r"10 neighbours beat 1 .* demo \(synthetic\) .* holds", run.stdout)
    assert re.search(r"GCN .* ogbn-arxiv .* 71.74 ± 0.29 .* not run", run.stdout)
    assert (tmp_path / "runs/mine/figures/fan-out.png").exists()
    wrong = gnn_harness("reproduce", "fastgnc", cwd=tmp_path)
    assert (wrong.returncode, wrong.stdout) == (2, "") and "fastgcn" in wrong.stderr
