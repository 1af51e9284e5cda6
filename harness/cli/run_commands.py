"""The commands `run` and `list`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from harness.cli.options import (
    DataDir,
    Device,
    Plugins,
    Retry,
    Scheduler,
    Threads,
    Timeout,
    Workers,
)
from harness.cli.report_commands import print_output

if TYPE_CHECKING:
    from pandas import DataFrame

    from harness.records import Record

_GRID_OPTIONS = "layer", "nodes_per_step", "edges_per_step", "world_size"


def _create_protocol_option(help: str, metavar: str = "N") -> Any:
    return Option(help=help, metavar=metavar, rich_help_panel="Protocol (defaults suit the graph)")


def _create_rank_option(help: str, metavar: str = "N") -> Any:
    return Option(help=help, metavar=metavar, rich_help_panel="One run over several processes")


def run_command(
    experiment: Annotated[
        Path | None,
        Argument(
            metavar="[FILE.toml]",
            help="An experiment. --dataset and --method pick among its runs, and other options "
            "replace its values.",
        ),
    ] = None,
    dataset: Annotated[
        list[str] | None, Option(metavar="D", help="A name or an imported directory; demo if none.")
    ] = None,
    method: Annotated[
        list[str] | None, Option(metavar="M[:key=value,...]", help="A method, or all.")
    ] = None,
    seeds: Annotated[int | None, Option(metavar="N", help="Runs of each method; 3.")] = None,
    task: Annotated[
        str | None, Option(metavar="node|link", help="Classify nodes (default), or predict links.")
    ] = None,
    link_split: Annotated[
        Path | None,
        Option(metavar="FILE.npz", help="Fixed valid_pos, valid_neg, test_pos and test_neg."),
    ] = None,
    split: Annotated[
        str | None, Option(help="public, full, random, per-class or public-sizes.")
    ] = None,
    split_seed: Annotated[
        int | None, Option(metavar="N", help="Give every run the split of this seed.")
    ] = None,
    inductive: Annotated[
        bool | None,
        Option("--inductive/--transductive", help="Train on the training nodes' subgraph alone."),
    ] = None,
    metric: Annotated[
        str | None,
        Option(
            help="accuracy, micro-f1, macro-f1, roc-auc or average-precision. For links mrr, "
            "hits@K, roc-auc or average-precision."
        ),
    ] = None,
    nodes_per_step: Annotated[
        list[int] | None,
        _create_protocol_option("Calibrate each sampler to this mean work; repeatable."),
    ] = None,
    edges_per_step: Annotated[
        list[int] | None, _create_protocol_option("The same, in aggregated entries; repeatable.")
    ] = None,
    epochs: Annotated[
        int | None, _create_protocol_option("Exactly N; by default, until convergence.")
    ] = None,
    max_steps: Annotated[
        int | None, _create_protocol_option("Stop after the epoch that passes N steps.")
    ] = None,
    patience: Annotated[
        int | None, _create_protocol_option("Stop after N validations without a gain.")
    ] = None,
    validate_every: Annotated[
        int | None, _create_protocol_option("Epochs between validations.")
    ] = None,
    checkpoint: Annotated[
        str | None, _create_protocol_option("The weights to test.", "best|last")
    ] = None,
    stop_on: Annotated[
        str | None, _create_protocol_option("What early stopping reads.", "score|loss|mean-loss")
    ] = None,
    inference: Annotated[
        str | None, _create_protocol_option("The neighbourhoods to test on.", "exact|sampled")
    ] = None,
    drop_last: Annotated[
        bool | None, _create_protocol_option("Drop an epoch's incomplete last batch.")
    ] = None,
    correct_and_smooth: Annotated[
        bool | None, _create_protocol_option("Spread training errors and labels after training.")
    ] = None,
    balance_classes: Annotated[
        bool | None, _create_protocol_option("Give rare classes more weight.")
    ] = None,
    tune_threshold: Annotated[
        bool | None, _create_protocol_option("Fit the decision threshold on validation nodes.")
    ] = None,
    layers: Annotated[int | None, _create_protocol_option("Depth; 2.")] = None,
    hidden: Annotated[int | None, _create_protocol_option("Width.")] = None,
    layer: Annotated[
        list[str] | None,
        _create_protocol_option("One layer for every method; repeatable.", "L[:key=value,...]"),
    ] = None,
    norm: Annotated[
        str | None, _create_protocol_option("After each hidden layer.", "none|batch|layer")
    ] = None,
    activation: Annotated[
        str | None, _create_protocol_option("Between layers.", "relu|elu|gelu|none")
    ] = None,
    residual: Annotated[
        bool | None, _create_protocol_option("Add a linear map of a layer's input.")
    ] = None,
    linear_head: Annotated[
        bool | None, _create_protocol_option("End in a dense classifier.")
    ] = None,
    embedding_width: Annotated[
        int | None, _create_protocol_option("For links: the output's width; that of --hidden.")
    ] = None,
    decoder_layers: Annotated[
        int | None, _create_protocol_option("For links: an MLP's depth; 0, a dot product.")
    ] = None,
    target_edges: Annotated[
        str | None,
        _create_protocol_option("For links: how positives pass messages.", "exclude|separate|keep"),
    ] = None,
    lr: Annotated[float | None, _create_protocol_option("Adam's learning rate.", "X")] = None,
    dropout: Annotated[float | None, _create_protocol_option("On hidden activations.", "X")] = None,
    input_dropout: Annotated[float | None, _create_protocol_option("On the features.", "X")] = None,
    weight_decay: Annotated[float | None, _create_protocol_option("L2 penalty.", "X")] = None,
    decay_on: Annotated[
        str | None, _create_protocol_option("The layers that it applies to.", "all|first")
    ] = None,
    bias: Annotated[bool | None, _create_protocol_option("Learn the layers' biases.")] = None,
    precision: Annotated[
        str | None, _create_protocol_option("float32, tf32 or bfloat16.", "P")
    ] = None,
    scaling: Annotated[
        str | None, _create_protocol_option("none, row-sum, row-length, unit or standard.", "S")
    ] = None,
    device: Device = "auto",
    placement: Annotated[
        str | None,
        Option(metavar="auto|device|host|disk", help="Where the features and history are kept."),
    ] = None,
    memory_limit: Annotated[
        str | None, Option(metavar="SIZE", help="Most device memory (host on the CPU), as in 4G.")
    ] = None,
    world_size: Annotated[
        list[int] | None, _create_rank_option("Share each training among N processes; repeatable.")
    ] = None,
    cache_fraction: Annotated[
        float | None,
        _create_rank_option("The share of all feature rows that a rank caches; 0.1.", "X"),
    ] = None,
    rank_partitioner: Annotated[
        str | None, _create_rank_option("How nodes are assigned to ranks.", "metis|random")
    ] = None,
    rank_timeout: Annotated[
        float | None, _create_rank_option("Seconds that a rank waits for another; 300.", "S")
    ] = None,
    threads: Threads = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    timeout: Timeout = None,
    retry: Retry = False,
    save_model: Annotated[
        bool, Option("--save-model", help="Keep each run's best weights in DIR/models.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the runs and which are done, and run nothing.")
    ] = False,
    plugin: Plugins = None,
    out: Annotated[Path, Option(metavar="DIR", help="Where the records go.")] = Path("runs"),
    data_dir: DataDir = None,
) -> None:
    """Run methods on data sets under one protocol, and print the comparison."""
    options = convert_to_keywords(locals())
    from harness.sweep.fork_server import start_server_early

    if not (dry_run or workers or scheduler or world_size or "WORLD_SIZE" in os.environ):
        start_server_early(threads)
    from harness.sweep.api import list_runs, run_records

    if options.pop("dry_run"):
        _print_runs(list_runs(**options))
    elif records := run_records(**options):  # Under torchrun, only rank 0 has records.
        print_comparison(records)


def convert_to_keywords(options: dict[str, Any]) -> dict[str, Any]:
    """A command's options under the names of the Python call, where repeatable ones are plural."""
    keywords = dict(options)
    for name in ("dataset", "method", "plugin"):
        keywords[f"{name}s"] = keywords.pop(name) or ()
    return keywords | {name: keywords[name] or None for name in _GRID_OPTIONS}


def print_comparison(records: "list[Record]") -> None:
    from harness.report import format_table

    print_output(format_table(records))
    if any(record.status == "failed" for record in records):
        raise typer.Exit(1)


def _print_runs(runs: "DataFrame") -> None:
    from harness.sweep.api import PENDING_STATUS

    for run in runs.itertuples():
        task = f"{run.split} split, {run.metric}{', inductive' * run.inductive}"
        task += ", links" * (run.task == "link")
        method = ":".join(filter(None, [run.method, run.settings]))
        parts = [f"{run.dataset}{' (synthetic)' * run.synthetic}", task, f"seed {run.seed}", method]
        print(f"{run.status:<8}", *filter(None, [*parts, run.protocol]), sep="  ")
    pending_count = (runs.status == PENDING_STATUS).sum()
    print(
        f"{len(runs) - pending_count} of {len(runs)} runs are done; {pending_count} to run",
        file=sys.stderr,
    )


def _print_settings(settings: dict[str, dict[str, Any]]) -> None:
    from harness.records.labels import format_value

    for name, entry in settings.items():
        default = entry["default"]
        assignment = f"{name}={'auto' if default is None else format_value(default)}"
        values = "; tuned over ".join(filter(None, [entry["values"], entry["search"]]))
        print(f"      {assignment:<25}", *filter(None, [entry["help"], f"({values})"]))


def list_command(plugin: Plugins = None) -> None:
    """List the methods and the layers with their settings, the data sets, and the studies."""
    from harness.data import list_catalogue
    from harness.studies.study import study_titles
    from harness.sweep.listing import describe_layers, describe_methods

    methods = describe_methods(plugin or ())
    print("Methods")
    for method in methods:
        tasks = [f"--task {task} only" for task in method["tasks"] if len(method["tasks"]) == 1]
        traits = ", ".join([method["claim"], *method["roles"], *tasks])
        print(f"\n  {method['method']} ({traits})\n    {method['summary']}")
        _print_settings(method["settings"])
    print("\nLayers")
    for layer in describe_layers(plugin or ()):
        print(f"\n  {layer['layer']}\n    {layer['summary']}")
        _print_settings(layer["settings"])
    print("\nData sets\n")
    for name, description in list_catalogue().items():
        print(f"  {name:<20} {description}")
    print("\nStudies\n")
    for name, title in study_titles().items():
        print(f"  {name:<20} {title}")
