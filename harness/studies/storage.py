"""A study's directory: beside the records, all else that its tables and figures are made from."""

import json
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.records import Store
from harness.records.atomic import write_atomically
from harness.studies.configurations import Configuration
from harness.studies.study import Study, read_study

FORMAT_VERSION = 1
STUDY_FILE, INDEX_FILE, MEASUREMENTS_FILE = "study.toml", "study.json", "measurements.json"


def write_study_directory(
    directory: Path, study: Study, configurations: list[Configuration]
) -> None:
    entries = [
        {
            "fields": config.fields,
            "absent": config.skip_reason,
            "synthetic": config.synthetic,
            "substitute": config.is_substitute,
            "quick": config.quick,
            "records": [record.identity.key for record in config.records],
        }
        for config in configurations
    ]
    write_atomically(directory / STUDY_FILE, study.file.read_bytes())
    write_json(directory / INDEX_FILE, {"study": study.name, "configurations": entries})


def read_study_directory(directory: Path) -> tuple[str, Study, list[Configuration]]:
    """The study's name, the study, and its configurations with their runs."""
    if not (index := read_json(directory / INDEX_FILE)):
        raise UsageError(f"{directory} holds no study; make one with: gnn-harness reproduce")
    entries = index["configurations"]
    stored = Store(directory).load() if any(entry["records"] for entry in entries) else []
    records = {record.identity.key: record for record in stored}
    measurements = read_json(directory / MEASUREMENTS_FILE).get("runs", {})
    configurations = [
        Configuration(
            entry["fields"],
            entry["absent"],
            entry["synthetic"],
            entry.get("substitute", entry["synthetic"]),
            entry["quick"],
            [records[key] for key in entry["records"] if key in records],
            measurements,
        )
        for entry in entries
    ]
    return index["study"], read_study(directory / STUDY_FILE), configurations


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT_VERSION} | content, separators=(",", ":"))
    write_atomically(path, f"{text}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is absent or damaged: running the study writes it again."""
    try:
        content = json.loads(path.read_bytes())
        if content["format"] <= FORMAT_VERSION:
            return content
    except (OSError, ValueError, TypeError, KeyError):
        return {}
    raise UsageError(f"{path} has format {content['format']}; upgrade gnn-harness")
