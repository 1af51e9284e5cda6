"""Makes the runs that the directories beside this file lack, and rewrites their tables.

With no argument it takes all of them. It resumes after an interruption. Run it on an idle machine.
"""

import runpy
import sys
from pathlib import Path
from typing import Any

import harness
from harness.records import Store
from harness.studies.thinning import thin_record

RESULTS_DIRECTORY = Path(__file__).parent
COMPARISON_OPTIONS: dict[str, Any] = {
    "datasets": ["wordnet", "ogbn-arxiv-structure", "amazon-computers", "tolokers"],
    "trials": 4,
    "confirm_seeds": 0,
    # Its first points avoid the lowest learning rates, whose trials would run to the step limit.
    "search_seed": 11,
    "workers": 2,
}
# The call and its options for each directory that has an experiment.toml. The others hold a study.
EXPERIMENTS: dict[str, tuple[Any, dict[str, Any]]] = {
    "comparison": (harness.tune, COMPARISON_OPTIONS),
    "citation": (harness.run, {"workers": 2}),
    "ranks": (harness.run, {"threads": 1}),
}


def generate_results(names: list[str]) -> None:
    studies = [path.parent.name for path in sorted(RESULTS_DIRECTORY.glob("*/study.json"))]
    render_results = runpy.run_path(str(RESULTS_DIRECTORY / "render.py"))["main"]
    for name in names or ["audit", *EXPERIMENTS, *studies]:
        directory = RESULTS_DIRECTORY / name
        if name == "audit":
            harness.run_audit(out=directory)
        elif name in EXPERIMENTS:
            call, options = EXPERIMENTS[name]
            call(experiment=directory / "experiment.toml", out=directory, device="cpu", **options)
            for record in (store := Store(directory)).load():
                store.save(thin_record(record))
            render_results([directory])
        else:
            harness.reproduce(name, out=RESULTS_DIRECTORY, thin=True, device="cpu", workers=2)
    runpy.run_path(str(RESULTS_DIRECTORY / "summarise.py"), run_name="__main__")


if __name__ == "__main__":
    try:
        generate_results(sys.argv[1:])
    except harness.UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
