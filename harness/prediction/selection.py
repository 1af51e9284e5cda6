"""Choosing a saved model, and checking that its plugin's code has not changed since training."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.data import Dataset
from harness.errors import UsageError
from harness.plugin.method import Method
from harness.plugin.registry import Registry
from harness.plugin.settings import split_spec
from harness.records import Store
from harness.sweep.fingerprint import PluginCode, capture_plugin_code, create_capture_cache
from harness.training.saved_model import SUFFIX, Description, read_description, read_model

# Releases up to 0.2.2 stored a digest of this length, of the files in the plugin's directory.
_LEGACY_DIGEST_LENGTH = 16

_logger = logging.getLogger("harness")


def find_models(
    path: Path, name: str | None, registry: Registry, tasks: Sequence[str] = ("node",)
) -> dict[Path, Description]:
    """The models at `path`, of the method `name` if given, that are readable and not stale.

    They are those of the first of `tasks` that has any.
    """
    if not path.exists():
        raise UsageError(f"there is no model or directory {path}")
    files = [*path.glob(f"*{SUFFIX}"), *path.glob(f"models/*{SUFFIX}")] if path.is_dir() else [path]
    models = {
        file: description
        for file, description in _read_descriptions(sorted(files)).items()
        if name in (None, description.method)
    }
    if not models:
        subject = f"{name} model" if name else "model"
        raise UsageError(f"no {subject} in {path}; make one with: gnn-harness run --save-model")
    found_tasks = {description.task for description in models.values()}
    if (task := next(filter(found_tasks.__contains__, tasks), None)) is None:
        remedy = "use predict --output links" if "link" in found_tasks else "run with --task link"
        raise UsageError(f"{path} has no model of the {tasks[0]} task; {remedy}")
    models = {file: description for file, description in models.items() if description.task == task}
    capture_code = create_capture_cache()
    current = {
        file: description
        for file, description in models.items()
        if None in (classes := _find_classes(description, registry))
        or not _is_stale(description, capture_code(*classes))
    }
    if not current:
        raise _create_stale_error(next(iter(models.values())))
    return _drop_superseded(current) if len(current) > 1 else current


def select_best_model(candidates: dict[Path, Description], data: Dataset) -> Path:
    """The highest validation score, among the models trained on `data` if there are any."""
    models = {file: d for file, d in candidates.items() if d.data_digest == data.digest}
    models = models or candidates
    ranked = sorted(models, key=lambda file: models[file].valid_score)
    best = {(d.data_digest, d.split, d.inductive, d.metric): f for f in ranked for d in [models[f]]}
    if len(best) > 1:
        choices = "; ".join(f"{file} ({_summarize_model(models[file])})" for file in best.values())
        raise UsageError(f"these models' scores cannot be compared, so name one file: {choices}")
    path = ranked[-1]
    if len(candidates) > 1:
        try:
            read_model(path)  # Unlike its description, this verifies the weights.
        except UsageError as error:
            _logger.warning(f"Skipped a model: {error}")
            return select_best_model({f: d for f, d in candidates.items() if f != path}, data)
        summary = _summarize_model(models[path])
        _logger.warning(f"Using {path}, the best of {len(models)} ({summary})")
    return path


def find_method_class(description: Description, registry: Registry) -> type[Method]:
    name, (cls, layer_class) = description.method, _find_classes(description, registry)
    if cls is None or layer_class is None:
        missing = (
            f"the method {name}" if cls is None else f"the layer {description.protocol['layer']}"
        )
        raise UsageError(f"{missing} is not installed; give its file with --plugin")
    code = capture_plugin_code(cls, layer_class)
    if _is_stale(description, code):
        raise _create_stale_error(description)
    if code.nonce or not _matches_code(description, code):
        _logger.warning(f"The code of {name} may have changed since training")
    return cls


def _find_classes(description: Description, registry: Registry) -> tuple[Any, Any]:
    """The model's method and layer, each None if the registry lacks it."""
    cls = registry.find_method(description.method)
    layer = description.protocol["layer"] or (cls.paper_layer if cls else "")
    return cls, registry.layers.get(split_spec(layer)[0])


def _matches_code(description: Description, code: PluginCode) -> bool:
    if len(description.method_digest) != _LEGACY_DIGEST_LENGTH:
        return description.method_digest == code.digest
    source = b"".join(sorted(file.content for file in code.files.values()))
    is_builtin = not code.digest
    return is_builtin or hashlib.sha256(source).hexdigest().startswith(description.method_digest)


def _is_stale(description: Description, code: PluginCode) -> bool:
    """A legacy digest covered only some of several files, so its mismatch then proves nothing."""
    is_verifiable = len(description.method_digest) != _LEGACY_DIGEST_LENGTH or len(code.files) == 1
    return is_verifiable and not _matches_code(description, code)


def _create_stale_error(description: Description) -> UsageError:
    return UsageError(
        f"the code of {description.method} or of its layer has changed since the model was "
        "trained; restore that code, or train again with: gnn-harness run --save-model"
    )


def _read_descriptions(files: list[Path]) -> dict[Path, Description]:
    """Raises the first error if no file can be read."""
    descriptions, errors = {}, []
    for file in files:
        try:
            descriptions[file] = read_description(file)
        except UsageError as error:
            errors.append(error)
    if errors and not descriptions:
        raise errors[0]
    for failure in errors:
        _logger.warning(f"Skipped a model: {failure}")
    return descriptions


def _drop_superseded(models: dict[Path, Description]) -> dict[Path, Description]:
    """Without the models whose runs were repeated under a later key, unless that leaves none."""
    directories = {file.parent.parent for file in models}
    keys = {key for directory in directories for key in Store(directory).list_superseded_keys()}
    return {f: d for f, d in models.items() if f.stem.rpartition("-")[2] not in keys} or models


def _summarize_model(description: Description) -> str:
    return (
        f"{description.dataset}{', synthetic' * description.synthetic}, {description.split} split"
        f"{', inductive' * description.inductive}, "
        f"validation {description.metric} {description.valid_score:.1f}"
    )
