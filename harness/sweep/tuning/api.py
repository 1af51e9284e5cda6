"""Tuning every method on one budget, and scoring the winners."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.arguments import as_list
from harness.errors import UsageError
from harness.records import Record, Store, build_runs_frame
from harness.sweep.api import expand_request
from harness.sweep.experiment import expand_experiment, split_layers
from harness.sweep.grid import GridPoint, create_run_specs, deduplicate_specs
from harness.sweep.runner import RunOptions, run_specs
from harness.sweep.tuning.trials import DEFAULT_CONFIRM_SEEDS, FIRST_TRIAL_SEED, Budget

if TYPE_CHECKING:
    from pandas import DataFrame


def tune(datasets: Any = (), methods: Any = (), **options: Any) -> "DataFrame":
    """Tunes every method on every data set, and returns the winners' runs, one a row.

    Takes the arguments of `tune_records`.
    """
    return build_runs_frame(tune_records(datasets, methods, **options))


def tune_records(
    datasets: Any = (),
    methods: Any = (),
    *,
    trials: int | None = None,
    seconds: float | None = None,
    repeats: int = 1,
    confirm_seeds: int = DEFAULT_CONFIRM_SEEDS,
    search_seed: int = 0,
    search_model: bool = False,
    out: str | Path = "tuned",
    **keywords: Any,
) -> list[Record]:
    """Searches, adds the winners to `out`/winners.toml, runs them, and returns their records.

    Args:
        trials, seconds: The budget of each method on each data set. By default, 20 trials.
        repeats: How many seeds a trial's validation score is the mean of.
        confirm_seeds: How many further seeds decide among the defaults and the best trials.
        search_seed: Seeds the choice of trials.
        search_model: Also search `layers`, `hidden`, `norm` and `residual`, for every method.
        keywords: Those of `run`. A setting that they give a value is not searched.
    """
    budget = Budget(trials, seconds, repeats, confirm_seeds, search_model)
    if find_spec("optuna") is None:
        raise UsageError("tuning needs Optuna: pip install optuna")
    from harness.sweep.tuning.outputs import WINNERS_FILE, read_outputs, write_outputs
    from harness.sweep.tuning.search import Search, run_searches

    options, request = RunOptions.split_keywords(keywords | {"out": out})
    with options.open_executor() as executor:
        searches = []
        for point in _split_points(expand_request(datasets, methods, **request)):
            (spec,) = replace(point, seeds=[0]).create_specs(options.hardware, options.data_dir)
            searches.append(Search(point, spec, budget, search_seed))
        deduplicate_specs(search.spec for search in searches)  # Checks the data sets' names.
        searches = list({search.name: search for search in searches}.values())
        Store(out).check_writable()
        read_outputs(Path(out))  # A damaged file is reported before the search, not after it.
        # A second is worth the same only on the same hardware. A trial is worth the same anywhere.
        hardware = sorted(set(map(str, executor.list_hardware()))) if seconds else []
        if len(hardware) > 1:
            raise UsageError("the workers' hardware differs, so give the budget in trials")
        for search in searches:
            conditions = hardware, float(options.timeout or 0)
            search.load_journal(Path(out, "trials"), conditions, options.retry)
        run_searches(searches, executor, options.progress)
    path, groups = Path(out, WINNERS_FILE), write_outputs(searches, Path(out))
    if options.progress:
        summaries = (search.format_summary() for search in searches)
        print(*summaries, f"Scoring the winners in {path} on new seeds", sep="\n", file=sys.stderr)
    # No file holds a method or a layer that the caller's script defines.
    given = [method for method in as_list(methods) if not isinstance(method, str)]
    classes = [method if isinstance(method, type) else type(method) for method in given]
    _, layer_classes = split_layers(request.get("layer"))
    points = expand_experiment(
        {"runs": groups}, path, {"methods": ["all", *classes]}, layer_classes
    )
    return run_specs(create_run_specs(points, options.hardware, options.data_dir), options)


def _split_points(points: list[GridPoint]) -> Iterator[GridPoint]:
    """One point for each data set and method."""
    for point in points:
        if point.tuning:
            raise UsageError(
                f"{point.error_prefix}these runs are tuned already; give the file to run"
            )
        if max(point.seeds) >= FIRST_TRIAL_SEED:
            raise UsageError(f"the seeds from {FIRST_TRIAL_SEED} on are kept for the trials")
        # If the split followed the seed, one seed's validation nodes would be another's test nodes.
        split_seed = point.split_seed or 0
        for source in point.datasets:
            for choice in point.choices:
                yield replace(point, datasets=[source], choices=[choice], split_seed=split_seed)
