import runpy
import shutil
from itertools import product

import pytest

from harness.records import MEASUREMENT_VERSION, RESULTS_VERSION, Store
from harness.sweep.api import expand_request
from tests.commands import ROOT

SCRIPT = runpy.run_path(str(ROOT / "results/render.py"))
EXPERIMENTS = runpy.run_path(str(ROOT / "results/generate.py"))["EXPERIMENTS"]
FIXED_OPTIONS = ("layer", "hidden", "norm", "linear_head", "max_steps")
MAX_RESULTS_BYTES = 12 * 10**6


@pytest.mark.parametrize("directory", SCRIPT["list_committed"](), ids=lambda path: path.name)
def test_the_committed_records_are_of_the_current_versions(directory):
    records = Store(directory).load() if (directory / "records").exists() else []
    versions = {(record.results_version, record.measurement_version) for record in records}
    assert versions <= {(RESULTS_VERSION, MEASUREMENT_VERSION)}, "run: tox -e results"


def test_the_comparison_has_every_run_that_its_experiment_asks_for():
    directory, (_, options) = ROOT / "results/comparison", EXPERIMENTS["comparison"]
    requested = {
        (dataset, choice.method.name, seed, *(point.protocol.get(name) for name in FIXED_OPTIONS))
        for point in expand_request(options["datasets"], experiment=directory / "experiment.toml")
        for dataset, choice, seed in product(point.datasets, point.choices, point.seeds)
    }
    records = Store(directory).load()
    stored = [
        (run.dataset.partition("@")[0], run.method, run.seed, *map(run.protocol.get, FIXED_OPTIONS))
        for run in (record.identity for record in records)
    ]
    assert set(stored) == requested and len(stored) == len(requested), "run: tox -e results"
    assert {(x.status, x.tuning) for x in records} == {("ok", f"{options['trials']} trials")}
    assert not any(record.result.cpu_contention for record in records)


def test_the_results_stay_small():
    files = (path for path in (ROOT / "results").rglob("*") if path.is_file())
    assert sum(path.stat().st_size for path in files) < MAX_RESULTS_BYTES


@pytest.mark.parametrize(
    "directory", SCRIPT["list_committed"](), ids=lambda directory: directory.name
)
def test_the_committed_tables_are_what_the_committed_records_give(directory, tmp_path):
    generated = shutil.ignore_patterns(*SCRIPT["FORMATS"], "figures")
    shutil.copytree(directory, tmp_path, ignore=generated, dirs_exist_ok=True)
    SCRIPT["main"]([tmp_path], figures=False)
    for name in SCRIPT["FORMATS"]:
        assert (tmp_path / name).read_text("utf-8") == (directory / name).read_text("utf-8"), name


def test_the_pages_show_the_committed_results():
    script = runpy.run_path(str(ROOT / "results/summarise.py"))
    texts = [page.read_text("utf-8") for page in script["PAGES"]]
    assert [text.count("-->\n\n|") for text in texts] == [1, 3]
    assert texts == list(map(script["render_page"], script["PAGES"])), "run: tox -e tables"
