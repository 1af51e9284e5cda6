"""The code of docs/add-a-method.md and examples/, run as it is written."""

import re
import shlex

import pytest

import harness
from tests.commands import ROOT, gnn_harness

GUIDE = (ROOT / "docs/add-a-method.md").read_text("utf-8")
FEW_DRAWS = "--draws=1000", "--variance-draws=20"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


def test_the_plugins_learn_from_the_edges_and_pass_the_audit(tmp_path):
    files = [ROOT / "examples/gat.py"]
    for number, code in enumerate(blocks("python")[:-1]):
        files.append(tmp_path / f"example{number}.py")
        files[-1].write_text(code)
    names = re.findall(r'@register\("(.*)"\)', "".join(file.read_text("utf-8") for file in files))
    assert len(names) == len(files) == 4
    runs = harness.run("demo", ["mlp", *names], plugins=files, seeds=1, epochs=40, out=tmp_path)
    assert (runs.valid_score[1:] > runs.valid_score[0] + 15).all(), list(runs.message)
    audited = gnn_harness(
        "audit", *names, *FEW_DRAWS, *(f"--plugin={file}" for file in files), cwd=tmp_path
    )
    assert audited.returncode == 0, audited.stdout + audited.stderr


def test_the_layer_runs_under_two_samplers_and_predicts_until_it_is_edited(tmp_path):
    (path := tmp_path / "gatv2.py").write_text(blocks("python")[-1])
    (command,) = re.findall(r"`gnn-harness (run --plugin gatv2.*)`", GUIDE)
    options = "--seeds=1", "--epochs=20", "--save-model"
    done = gnn_harness(*shlex.split(command), *options, cwd=tmp_path)
    assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr
    runs = harness.export(tmp_path / "runs").set_index("method")
    assert runs.layer.to_dict() == {"graphsage": "gatv2:heads=2", "gas": "gatv2:heads=2"}
    assert (runs.valid_score > 60).all() and (runs.claim == "biased").all()
    assert harness.predict(tmp_path / "runs", "demo", plugins=path)["class"].nunique() > 1
    path.write_text(path.read_text().replace("return self", "return -self"))
    with pytest.raises(harness.UsageError, match="has changed"):
        harness.predict(tmp_path / "runs", "demo", plugins=path)


def test_an_installed_package_needs_no_plugin_option(tmp_path):
    (declaration,) = blocks("toml")
    group, entry = re.fullmatch(r'\[.*"(.*)"\]\n(.*)\n', declaration).groups()
    site = tmp_path / "site"
    for path, text in {
        "my_package/heavy_edges.py": blocks("python")[0],
        "my_package-1.dist-info/METADATA": "Name: my-package\nVersion: 1\n",
        "my_package-1.dist-info/entry_points.txt": f"[{group}]\n" + entry.replace('"', ""),
    }.items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(text)
    arguments = "run", "--method=heavy-edges", "--seeds=1", "--epochs=2"
    done = gnn_harness(*arguments, cwd=tmp_path, PYTHONPATH=str(site))
    assert done.returncode == 0 and "| heavy-edges" in done.stdout, done.stderr
