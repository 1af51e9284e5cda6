"""Check the CUDA path on a GPU, most informative stage first. Exit 1 unless every stage passes."""

import argparse
import os
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import NamedTuple

from harness.data.download import get_data_root, is_downloaded
from harness.data.published import PUBLISHED
from harness.errors import UsageError
from harness.sweep.machine import choose_hardware

TIME_LIMIT_S = 450
INTERRUPT_TIMEOUT_S = 10


class Stage(NamedTuple):
    arguments: list[str]  # for `python -m`
    timeout_s: float


def list_stages(runs_directory: str, num_workers: int) -> dict[str, Stage]:
    """Use the citation graphs only if their files are present, so that nothing is downloaded."""
    entries = [PUBLISHED[name] for name in ("cora", "citeseer", "pubmed")]
    has_real_data = all(is_downloaded(get_data_root(None), e.folder, e.downloads) for e in entries)
    dataset = "cora" if has_real_data else "demo"
    run = ["harness", "run", "--device=cuda", f"--dataset={dataset}", "--seeds=1"]
    pytest = ["pytest", "-q", "--tb=short", f"--numprocesses={num_workers}"]
    kernel_tests = ["tests/gpu/test_kernels.py", "tests/gpu/test_attention.py"]
    other_tests = ["tests/gpu", *(f"--ignore={path}" for path in kernel_tests)]
    if not has_real_data:
        other_tests += ["-m", "not real_data"]
    return {
        "run": Stage([*run, f"--out={runs_directory}"], 120),
        "kernels": Stage([*pytest, *kernel_tests], 90),
        "training": Stage([*pytest, *other_tests], 240),
        "timings": Stage(["benchmarks.gpu.timing"], TIME_LIMIT_S),
    }


def run_stage(stage: Stage, log_path: Path, deadline: float) -> str:
    """Run `stage` with its output going to `log_path`, and return its status."""
    timeout_s = min(stage.timeout_s, deadline - monotonic())
    log_path.write_text("")
    if timeout_s <= 0:
        return "not started"
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if stage.arguments[0] == "pytest":  # Its workers share the cores.
        environment["OMP_NUM_THREADS"] = "1"
    command = [sys.executable, "-m", *stage.arguments]
    with log_path.open("w") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=environment, process_group=0
        )
    try:
        return "failed" if process.wait(timeout_s) else "passed"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then reports the failures so far
        with suppress(subprocess.TimeoutExpired):
            process.wait(INTERRUPT_TIMEOUT_S)
        return "timed out"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(prog="tox -e gpu --", description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("build/gpu"), help="directory for the logs"
    )
    parser.add_argument("--time-limit", type=float, default=TIME_LIMIT_S, help="total seconds")
    parser.add_argument("--stage", action="append", choices=list_stages("", 1), help="repeatable")
    options = parser.parse_args()
    deadline = monotonic() + options.time_limit
    try:
        hardware = choose_hardware("cuda", None)  # The self-test also compiles the kernels.
    except UsageError as error:
        sys.exit(f"This needs a working GPU. {str(error).rpartition(';')[0]}.")
    options.out.mkdir(parents=True, exist_ok=True)
    summary = [f"{hardware.processor}; torch {version('torch')}, Triton {version('triton')}"]
    print(summary[0], flush=True)
    statuses = set()
    with TemporaryDirectory() as runs_directory:  # Existing records would not be run again.
        for name, stage in list_stages(runs_directory, min(hardware.threads, 14)).items():
            if options.stage and name not in options.stage:
                continue
            log_path, start = options.out / f"{name}.log", monotonic()
            print(f"\nRunning {name}, with output in {log_path}", flush=True)
            statuses.add(status := run_stage(stage, log_path, deadline))
            summary.append(f"{name}: {status} ({monotonic() - start:.0f} s)")
            (options.out / "summary.txt").write_text("\n".join(summary) + "\n")
            print(log_path.read_text(), summary[-1], sep="", flush=True)
    return int(statuses != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
