"""What a plugin's key covers, and that records, verdicts and models follow it."""

import importlib
import sys
import threading
from types import ModuleType

import pandas as pd
import pytest

import harness
from harness.plugin.registry import Registry
from harness.records import Store, versions
from harness.sweep.fingerprint import capture_plugin_code
from tests.in_process import InProcess

PLUGIN = """
from dataclasses import dataclass
import harness
{header}

@harness.register("mine")
@dataclass
class Mine(harness.Method):
    claim = "exact"

    def batches(self, targets, rng):
        {statement}
        yield self.expand(targets[: {count}], lambda rows, hop: self.exact.rows(rows))
"""


def format_plugin(header="", statement="pass", count="None"):
    return PLUGIN.format(header=header, statement=statement, count=count)


@pytest.fixture(autouse=True)
def _isolate_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("lib", "mine")]:
        del sys.modules[name]


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def capture_file(directory):
    return capture_plugin_code(Registry([directory / "mine.py"]).methods["mine"])


def run_as_main(monkeypatch, source, path=None):
    """Executes `source` as a notebook cell, or as the script at `path`."""
    module = ModuleType("__main__")
    if path:
        module.__file__ = str(path)
    monkeypatch.setitem(sys.modules, "__main__", module)
    exec(compile(source, path or "<cell>", "exec"), vars(module))
    return module


@pytest.mark.parametrize(
    ("header", "statement", "extra_files"),
    [
        ("from lib.deep.limits import COUNT", "pass", {"lib/__init__.py": ""}),
        ("", "from lib.deep import limits", {"lib/deep/__init__.py": ""}),
        ("", "import lib.deep.limits", {}),
        ("import lib", "pass", {"lib/__init__.py": "def f():\n    from .deep import limits"}),
        ("import lib.a.b", "pass", {"lib/a/b.py": "from ..deep.limits import *"}),
    ],
    ids=["sub-package", "in-function", "namespace", "relative-in-function", "two-levels-up"],
)
def test_the_key_follows_every_import_and_nothing_else(header, statement, extra_files, tmp_path):
    files = {"mine.py": format_plugin(header, statement), "lib/deep/limits.py": "COUNT = 1"}
    write_files(tmp_path, files | extra_files)
    first = capture_file(tmp_path)
    write_files(tmp_path, {"unused.py": "", "lib/unused.py": ""})
    assert capture_file(tmp_path).source_digest == first.source_digest
    write_files(tmp_path, {"lib/deep/limits.py": "COUNT = 2"})
    assert capture_file(tmp_path).source_digest != first.source_digest
    write_files(tmp_path, files)
    assert capture_file(tmp_path).source_digest == first.source_digest


def test_a_plugins_digest_is_the_same_in_every_release(tmp_path):
    """Saved models store it, so `predict` would refuse all plugins' models if it changed."""
    header = "from lib import COUNT"
    write_files(tmp_path, {"mine.py": format_plugin(header, count="COUNT"), "lib.py": "COUNT = 1"})
    assert capture_file(tmp_path).digest == "6e7a37340f9282e5a66c0fc4"


def test_two_plugins_keep_their_own_helpers_of_one_name(tmp_path):
    for name in "ab":
        plugin = format_plugin("from lib import COUNT", count="COUNT")
        write_files(tmp_path / name, {"mine.py": plugin, "lib.py": f"COUNT = {ord(name)}"})
    classes = [Registry([tmp_path / name / "mine.py"]).methods["mine"] for name in "aba"]
    codes = [capture_plugin_code(cls) for cls in classes]
    assert [code.files["lib"].path.parent.name for code in codes] == ["a", "b", "a"]
    assert codes[0].digest == codes[2].digest != codes[1].digest


def test_a_constant_from_the_environment_is_part_of_the_key(tmp_path, monkeypatch):
    header = "import os\nCOUNT = int(os.environ.get('TARGET_COUNT', 1))"
    write_files(tmp_path, {"mine.py": format_plugin(header, count="COUNT")})
    first = capture_file(tmp_path)
    monkeypatch.setenv("TARGET_COUNT", "2")
    assert capture_file(tmp_path).digest != first.digest


@pytest.mark.parametrize(
    ("header", "count"),
    [
        ("COUNT = VALUE", "COUNT"),
        ("def make(n):\n    return lambda: n\nget = make(VALUE)", "get()"),
        ("def get(n=VALUE):\n    return n", "get()"),
        ("import functools\n@functools.cache\ndef get():\n    return VALUE", "get()"),
        ("import torch\n@torch.no_grad()\ndef get():\n    return VALUE", "get()"),
        ("import torch\nCOUNT = torch.tensor([VALUE])", "COUNT[0]"),
        ("import numpy\nCOUNT = numpy.array([VALUE])", "COUNT[0]"),
        ("import argparse\nconfig = argparse.Namespace(count=VALUE, s={'a', 'b'})", "config.count"),
        ("class Config:\n    count = VALUE", "Config.count"),
        ("import functools\nget = functools.partial(int, VALUE)", "get()"),
        ("", "VALUE"),
    ],
)
def test_a_notebook_method_is_keyed_by_the_values_that_it_reads(header, count, monkeypatch):
    def compute_key(value, other_cell=""):
        source = other_cell + format_plugin(header, count=count).replace("VALUE", str(value))
        return capture_plugin_code(run_as_main(monkeypatch, source).Mine).source_digest

    assert compute_key(1) == compute_key(1, "exact = rows = 'never read'\n") != compute_key(2)


def test_what_cannot_be_hashed_or_followed_never_repeats_a_key(tmp_path, monkeypatch):
    notebook = run_as_main(monkeypatch, format_plugin(statement="print(lock)"))
    notebook.lock = threading.Lock()
    assert len({capture_plugin_code(notebook.Mine).source_digest for _ in range(2)}) == 2
    write_files(tmp_path, {"mine.py": format_plugin(statement="__import__(self.name)")})
    assert capture_file(tmp_path).source_digest != capture_file(tmp_path).source_digest


def test_a_file_has_one_key_as_a_plugin_a_module_and_a_script(tmp_path, monkeypatch):
    source = format_plugin("COUNT = 5", count="COUNT")
    write_files(tmp_path, {"mine.py": source})
    expected = capture_file(tmp_path).digest
    assert capture_plugin_code(importlib.import_module("mine").Mine).digest == expected
    script = run_as_main(monkeypatch, source, tmp_path / "mine.py")
    assert capture_plugin_code(script.Mine).digest == expected


def test_instantiating_a_pyg_layer_does_not_change_its_key(tmp_path):
    header = """
from torch_geometric.nn import MessagePassing
class Conv(MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)
"""
    write_files(tmp_path, {"mine.py": format_plugin(header, "Conv()")})
    cls = Registry([tmp_path / "mine.py"]).methods["mine"]
    before, conv = capture_plugin_code(cls), sys.modules[cls.__module__].Conv()
    assert "propagate" in vars(type(conv))
    assert capture_plugin_code(cls).source_digest == before.source_digest


def test_every_plugin_class_of_a_run_counts_and_built_in_ones_add_nothing(tmp_path, monkeypatch):
    notebook = run_as_main(monkeypatch, "import harness\nclass Own(harness.Layer):\n    scale = 1")
    builtin = Registry().methods["gcn"]
    first = capture_plugin_code(builtin, notebook.Own)
    assert first.digest == capture_plugin_code(notebook.Own).digest
    notebook.Own.scale = 2
    assert capture_plugin_code(builtin, notebook.Own).digest not in (first.digest, "")
    assert capture_plugin_code(builtin).digest == ""


@pytest.mark.parametrize(
    ("name", "value"),
    [("RESULTS_VERSION", 0), ("MEASUREMENT_VERSION", 0), ("get_torch_release", lambda: "0")],
)
def test_each_version_is_part_of_the_key(name, value, monkeypatch):
    before = versions.compute_source_digest("")
    monkeypatch.setattr(versions, name, value)
    assert versions.compute_source_digest("") != before


@pytest.mark.parametrize(
    ("header", "statement"),
    [
        ("", "open('count.txt').read()"),
        (
            "from pathlib import Path; PATH = Path(__file__).parent / 'count.txt'",
            "PATH.read_text()",
        ),
        ("import numpy as np; COUNTS = np.loadtxt('count.txt')", "COUNTS"),
        ("from lib import read; DATA = read('count.txt')", "DATA"),
        ("import os", "os.environ['MINE_COUNT']"),
        ("import os", "[os.getenv(name) for name in ('OTHER', 'MINE_COUNT')]"),
        ("import os; NAME = 'MINE_COUNT'", "os.getenv(NAME)"),
    ],
)
def test_the_key_follows_a_file_or_variable_that_it_reads(header, statement, tmp_path, monkeypatch):
    helper = "def read(path): return bytearray(open(path, 'rb').read())"
    write_files(tmp_path, {"mine.py": format_plugin(header, statement), "lib.py": helper})
    monkeypatch.chdir(tmp_path)
    codes = []
    for count in ("1", "20"):
        monkeypatch.setenv("MINE_COUNT", count)
        write_files(tmp_path, {"count.txt": count})
        codes += [capture_file(tmp_path), capture_file(tmp_path)]
    first, repeated, changed, _ = (code.source_digest for code in codes)
    assert first == repeated != changed
    assert len({(code.digest, code.nonce) for code in codes}) == 1  # Saved models still open.


@pytest.mark.parametrize(
    ("statement", "is_reused"),
    [("open(self.path).read()", False), ("open(self.path, 'a').write('x')", True)],
)
def test_a_plugin_that_reads_an_unknown_file_is_run_again(statement, is_reused, tmp_path):
    write_files(tmp_path, {"mine.py": format_plugin(statement=statement)})
    first, second = (capture_file(tmp_path).source_digest for _ in range(2))
    assert (first == second) == is_reused


def test_the_key_follows_the_release_of_an_imported_library(tmp_path, monkeypatch):
    write_files(tmp_path, {"mine.py": format_plugin(statement="import pymetis")})
    before = capture_file(tmp_path)
    monkeypatch.setattr("harness.sweep.external_inputs.version", lambda name: "0")
    after = capture_file(tmp_path)
    assert before.source_digest != after.source_digest and before.digest == after.digest


def test_a_run_sees_a_constant_that_the_caller_assigned_in_a_module(tmp_path):
    plugin = format_plugin("import lib", "assert lib.COUNT == 7, lib.COUNT")
    write_files(tmp_path, {"mine.py": plugin, "lib.py": "COUNT = 1"})
    sys.path.insert(0, str(tmp_path))  # Earlier tests' plugin directories also have a mine.py.
    sys.modules.pop("mine", None)
    module = importlib.import_module("mine")
    module.lib.COUNT = 7
    runs = harness.run("demo", module.Mine, seeds=1, epochs=1, out=tmp_path, progress=False)
    assert (runs.status[0], runs.message[0]) == ("ok", "")


def test_records_verdicts_and_models_follow_an_edited_helper(tmp_path, monkeypatch):
    InProcess(monkeypatch)
    monkeypatch.setattr(
        "harness.audit.job.AuditSpec._run_checks", lambda s: s.create_failure("n/a", "")
    )
    plugin = format_plugin("from lib.limits import COUNT", count="COUNT")
    write_files(tmp_path, {"mine.py": plugin, "lib/limits.py": "COUNT = None"})
    options = {"plugins": tmp_path / "mine.py", "out": tmp_path, "progress": False}

    def train():
        harness.run("demo", "mine", seeds=1, epochs=5, save_model=True, **options)
        [record] = Store(tmp_path).load()
        return record

    def predict(path):
        return harness.predict(path, "demo", plugins=options["plugins"]).attrs["model"]

    old = train()
    harness.run_audit(workers=0, **options)
    [verdict_digest] = pd.read_csv(tmp_path / "audit.csv", dtype=str).source_digest
    old_model = predict(tmp_path)
    write_files(tmp_path, {"lib/limits.py": "COUNT = 2"})
    with pytest.raises(harness.UsageError, match="has changed since the model was trained"):
        predict(old_model)
    new = train()
    assert new.result.valid_score < old.result.valid_score
    assert old.identity.source_digest == verdict_digest != new.identity.source_digest
    assert new.identity.key in predict(tmp_path)
