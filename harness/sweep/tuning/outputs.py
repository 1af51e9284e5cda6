"""The searches' outputs: the winners as an experiment file, and the trials as a table."""

import csv
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock
from pandas import DataFrame

from harness.csv_text import to_csv
from harness.errors import UsageError
from harness.records.atomic import write_output
from harness.sweep.experiment import get_dataset_address
from harness.sweep.experiment_file import TOP_KEYS, prefix_errors, read_toml, validate_table
from harness.sweep.tuning.search import Search
from harness.sweep.tuning.space import split_values, to_toml_value

WINNERS_FILE = "winners.toml"
TRIALS_FILE = "trials.csv"

_HEADER = "# Settings chosen on validation scores. `gnn-harness tune` adds and replaces groups.\n"


def write_outputs(searches: Sequence[Search], directory: Path) -> list[dict[str, Any]]:
    """Merges the searches into both files, and returns the searches' own [[runs]] groups."""
    new_groups = [_create_group(search, directory) for search in searches]
    with FileLock(directory / "trials" / "outputs.lock"):
        groups, rows = read_outputs(directory)
        for search, group in zip(searches, new_groups, strict=True):
            matches = (index for index, old in enumerate(groups) if _is_replaced(old, group))
            index = next(matches, len(groups))
            groups[index : index + 1] = [group]
            rows = [row for row in rows if str(row.get("search")) != str(index + 1)]
            rows += _create_rows(search, index + 1)
        # One table at a time, since tomli-w writes a short array of tables on one line.
        tables = [tomli_w.dumps({"runs": g}).replace("[runs]", "[[runs]]", 1) for g in groups]
        write_output(directory / TRIALS_FILE, to_csv(DataFrame(rows, dtype=object)).encode())
        write_output(directory / WINNERS_FILE, "\n".join([_HEADER, *tables]).encode())
    return new_groups


def read_outputs(directory: Path) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The groups and the trial rows of earlier commands."""
    winners_path, trials_path = directory / WINNERS_FILE, directory / TRIALS_FILE
    if not winners_path.exists():
        return [], []
    document = read_toml(winners_path)
    with prefix_errors(f"{winners_path}: "):
        validate_table(document, {"runs": TOP_KEYS["runs"]})
    try:
        with trials_path.open(encoding="utf-8-sig", newline="") as file:
            return document.get("runs", []), list(csv.DictReader(file))
    except FileNotFoundError:
        return document.get("runs", []), []
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"cannot read {trials_path} to add to it: {error}") from None


def _is_replaced(old: dict[str, Any], new: dict[str, Any]) -> bool:
    # Release 0.2.2 gave its groups no names.
    keys = ["name"] if "name" in old else ["datasets", "methods", "split", "split_seed", "metric"]
    keys.append("task")
    return all(old.get(key) == new.get(key) for key in keys)


def _create_rows(search: Search, group_number: int) -> list[dict[str, Any]]:
    winner_index = search.winner_index
    return [
        {
            "search": group_number,
            "dataset": search.spec.identity.dataset,
            "synthetic": search.spec.synthetic,
            "method": search.spec.identity.method,
            "trial": index + 1,
            "winner": index == winner_index,
            "status": trial.status,
            "valid_score": trial.valid_score,
            "seconds": trial.seconds,
            "message": trial.message,
            "confirmed_valid_score": search.get_confirmed_score(index),
            **search.get_trial_values(index),
        }
        for index, trial in enumerate(search.counted_trials)
    ]


def _create_group(search: Search, directory: Path) -> dict[str, Any]:
    point, identity, winner_index = search.point, search.spec.identity, search.winner_index
    # The first trial was given no values: it took the defaults.
    protocol, settings = split_values(search.get_trial_values(winner_index) if winner_index else {})
    source = get_dataset_address(point.datasets[0])
    is_count = point.seeds == list(range(len(point.seeds)))
    group = {
        "name": search.name,
        "datasets": source if isinstance(source, str) else _make_relative(source, directory),
        "methods": identity.method,
        "plugins": [_make_relative(file, directory) for file in point.plugins],
        "seeds": len(point.seeds) if is_count else point.seeds,
        "task": None if point.task == "node" else point.task,
        "link_split": point.link_split and _make_relative(point.link_split, directory),
        "split": point.split,
        "split_seed": point.split_seed,
        "inductive": point.inductive,
        "metric": point.metric,
        "tuning": str(search.budget),
        "protocol": {name: to_toml_value(x) for name, x in identity.protocol.items()} | protocol,
        "settings": {name: to_toml_value(x) for name, x in identity.settings.items()} | settings,
    }
    return {key: value for key, value in group.items() if value not in (None, [], {})}


def _make_relative(path: Path, directory: Path) -> str:
    relative = Path(os.path.relpath(path.resolve(), directory.resolve())).as_posix()
    return relative if "/" in relative else f"./{relative}"  # Or it could be a data set's name.
