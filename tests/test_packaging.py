import subprocess
import sys
import zipfile

from harness.plugin.registry import Registry
from tests.commands import ROOT, gnn_harness


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    assert gnn_harness("new-method", "mine", cwd=tmp_path, PYTHONPATH=str(site)).returncode == 0
    arguments = "run", "--plugin=mine.py", "--seeds=1", "--epochs=2"
    done = gnn_harness(*arguments, cwd=tmp_path, PYTHONPATH=str(site))
    assert done.returncode == 0 and "| mine" in done.stdout and "| vrgcn" in done.stdout
    # The kernels were compiled from the wheel's files, and not from the checkout's.
    assert list(site.glob("harness/kernels/cpu/__pycache__/*.nbi"))


def test_a_methods_module_of_the_user_does_not_shadow_the_built_in_methods(tmp_path):
    (tmp_path / "methods.py").write_text("LEARNING_RATE = 0.01\n")
    script = tmp_path / "experiment.py"
    script.write_text(
        "import harness, methods\n"
        "print(methods.LEARNING_RATE, *sorted(set(harness.list_methods()['method'])))\n"
    )
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert process.stdout.split() == ["0.01", *sorted(Registry(task=None).methods)]
    assert "graphsage" in process.stdout.split() and not process.stderr
