"""Running a benchmark."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.arguments import as_list
from harness.distributed.rendezvous import DEFAULT_RANK_TIMEOUT_S
from harness.errors import UsageError
from harness.plugin.registry import MethodSpec
from harness.records import Record, build_runs_frame
from harness.sweep.experiment import expand_experiment, split_layers
from harness.sweep.experiment_file import read_toml
from harness.sweep.grid import GridPoint, create_run_specs, parse_seeds
from harness.sweep.job import RunSpec
from harness.sweep.progress import format_settings
from harness.sweep.runner import RunOptions, find_finished_runs, run_specs
from harness.sweep.torchrun import TorchrunExecutor, get_torchrun_world_size

if TYPE_CHECKING:
    from pandas import DataFrame

PENDING_STATUS = "to run"


def run(
    datasets: Any = (), methods: Any = (), *, dry_run: bool = False, **options: Any
) -> "DataFrame":
    """Runs every method on every data set, and returns one row a run.

    Takes the arguments of `expand_request` and the fields of `RunOptions`. With `dry_run` nothing
    is run, and a row's status is that of its record in `out`, or "to run".
    """
    if dry_run:
        return list_runs(datasets, methods, **options)
    return build_runs_frame(run_records(datasets, methods, **options))


def expand_request(
    datasets: Any = (),
    methods: MethodSpec | Iterable[MethodSpec] = (),
    *,
    experiment: str | Path | None = None,
    seeds: int | Iterable[int] | None = None,
    task: str | None = None,
    link_split: str | Path | None = None,
    split: str | None = None,
    split_seed: int | None = None,
    inductive: bool | None = None,
    metric: str | None = None,
    plugins: str | Path | Iterable[str | Path] = (),
    **protocol: Any,
) -> list[GridPoint]:
    """The grid points to run.

    Args:
        datasets: One or a list of: a name, an imported directory, a Dataset, or a PyG Data object.
            By default, "demo".
        methods: One or a list of: "name:key=value,...", "all", or a Method class or instance.
            By default, the default methods, those of `plugins`, and each layer's exact baseline.
        experiment: A TOML file. `datasets` and `methods` then filter its runs, and the other
            arguments replace its values.
        seeds: How many, or which. By default, 3.
        task: "node", the default, or "link".
        link_split: An .npz file with a fixed split of the edges.
        split, inductive, metric: By default, what is customary for each data set.
        split_seed: Give every run the split of this seed. By default, a split follows the run's.
        protocol: The fields of Protocol, such as layer, hidden, epochs and lr. A list is a grid.
            `layer` also takes a registered Layer class.
    """
    layer_classes: list[type] = []
    if protocol.get("layer") is not None:
        protocol["layer"], layer_classes = split_layers(protocol["layer"])
    options = {
        "datasets": as_list(datasets),
        "methods": as_list(methods),
        "plugins": as_list(plugins),
        "seeds": None if seeds is None else parse_seeds(seeds),
        "task": task,
        "link_split": None if link_split is None else Path(link_split).expanduser(),
        "split": split,
        "split_seed": split_seed,
        "inductive": inductive,
        "metric": metric,
        "protocol": _drop_none(protocol),
    }
    document = {} if experiment is None else read_toml(experiment)
    return expand_experiment(document, experiment, _drop_none(options), layer_classes)


def run_records(datasets: Any = (), methods: Any = (), **keywords: Any) -> list[Record]:
    """Runs what `out` does not hold yet, and returns the records of all requested runs.

    Under torchrun, the ranks other than 0 return no records.
    """
    if not (world_size := get_torchrun_world_size()):
        return run_specs(*_resolve_request(datasets, methods, keywords))
    if (requested := as_list(keywords.get("world_size") or world_size)) != [world_size]:
        raise UsageError(f"world_size={requested} differs from torchrun's {world_size} ranks")
    specs, options = _resolve_request(datasets, methods, keywords | {"world_size": world_size})
    if options.workers or options.scheduler:
        raise UsageError("give no workers or scheduler under torchrun, whose ranks do each run")
    rank_timeout_s = options.rank_timeout or DEFAULT_RANK_TIMEOUT_S
    executor = TorchrunExecutor(options.hardware, options.timeout, rank_timeout_s)
    if executor.rank == 0:
        return run_specs(specs, options, executor)
    with executor:
        executor.follow_first_rank(specs)
    return []


def list_runs(datasets: Any = (), methods: Any = (), **keywords: Any) -> "DataFrame":
    """What `run_records` would do with the same arguments, one row a run. `out` is only read."""
    from pandas import DataFrame

    specs, options = _resolve_request(datasets, methods, keywords)
    return DataFrame(map(_describe_run, specs, find_finished_runs(specs, options)))


def _resolve_request(
    datasets: Any, methods: Any, keywords: dict[str, Any]
) -> tuple[list[RunSpec], RunOptions]:
    options, request = RunOptions.split_keywords(keywords)
    points = expand_request(datasets, methods, **request)
    return create_run_specs(points, options.hardware, options.data_dir), options


def _describe_run(spec: RunSpec, record: Record | None) -> dict[str, Any]:
    identity = spec.identity
    return {
        "status": record.status if record else "n/a" if spec.unsupported_reason else PENDING_STATUS,
        "dataset": identity.dataset,
        "synthetic": spec.synthetic,
        "split": identity.split,
        "inductive": identity.inductive,
        "metric": identity.metric,
        "method": identity.method,
        "seed": identity.seed,
        "settings": format_settings(identity.settings),
        "protocol": format_settings(identity.protocol),
        "task": identity.task,
    }


def _drop_none(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
