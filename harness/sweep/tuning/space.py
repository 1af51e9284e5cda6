"""The search space (shared settings, and a plugin's own), and sampling from it."""

import random
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from math import prod
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from scipy.stats.qmc import Sobol

from harness.errors import PluginError, UsageError
from harness.nn.binding import configure_method, get_layer_classes
from harness.plugin.method import trains_network
from harness.plugin.settings import get_settings, parse_settings
from harness.records import Record
from harness.records.labels import format_value
from harness.sweep.job import RunSpec
from harness.sweep.tuning.trials import Trial, Values
from harness.training.protocol import Protocol

_DROPOUTS = (0.0, 0.2, 0.35, 0.5, 0.65, 0.8)
SHARED_SPACE = {
    "lr": (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2),
    "weight_decay": (0.0, 1e-6, 1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2),
    "dropout": _DROPOUTS,
    "input_dropout": _DROPOUTS,
}
MODEL_SPACE = {
    "layers": (1, 2, 3, 4),
    "hidden": (32, 64, 128, 256),
    "norm": ("none", "batch", "layer"),
    "residual": (False, True),
}
_SPREAD_POWERS = (-1, -0.5, 0.5, 1)
# Scores are from 0 to 100. A trial without one ranks last, so that its region is avoided.
_NO_SCORE = -1.0
# The defaults, and then points that cover the space evenly.
_INITIAL_TRIALS = 9


class SearchSpace:
    """The searchable settings of `spec` that the user has not fixed."""

    def __init__(
        self,
        spec: RunSpec,
        fixed_protocol: Collection[str],
        fixed: Collection[str],
        search_model: bool = False,
    ) -> None:
        self._spec = spec
        shared: dict[str, Sequence[Any]] = {**SHARED_SPACE, **(MODEL_SPACE if search_model else {})}
        self.declared: dict[str, Mapping[str, Any]] = {
            f"protocol.{name}": {"search": values}
            for name, values in shared.items()
            if name not in fixed_protocol and trains_network(spec.method)
        }
        method: Any = spec.method
        for entry in fields(method):
            search, spread = entry.metadata.get("search", ()), entry.metadata.get("spread")
            try:
                typed = [parse_settings(type(method), {entry.name: x}, "") for x in search]
            except UsageError as error:
                raise PluginError(f"{method.name}: in its search space, {error}") from None
            if (search or spread) and entry.name not in fixed:
                values = [value[entry.name] for value in typed]
                self.declared[f"settings.{entry.name}"] = {"search": values, "spread": spread}

    def get_effective_values(self, record: Record) -> Values:
        """The values that a run had, with the defaults that followed from its graph."""
        parts = (key.split(".") for key in self.declared)
        return {f"{a}.{name}": to_toml_value(getattr(record, a).get(name)) for a, name in parts}

    def list_candidates(self, defaults: Values) -> dict[str, list[Any]]:
        """Each setting's values, its default among them, and in order if they are numbers."""
        candidates = {}
        for key, declared in self.declared.items():
            default, others = defaults[key], list(declared["search"])
            if spread := declared.get("spread"):
                others = [_scale_value(default, spread**power) for power in _SPREAD_POWERS]
            values = [default]
            for value in map(to_toml_value, others):
                with suppress(UsageError):
                    self.apply_values({key: value})
                    values += [value] * (value not in values)
            candidates[key] = sorted(values, key=parse_numbers) if is_ordered(values) else values
        return candidates

    def fit_to_depth(self, values: Values) -> Values:
        """Resize each setting with one item a layer, such as "10/25", to the depth in `values`.

        Further layers repeat its smallest item, because fan-outs multiply.
        """
        default_depth = self._spec.protocol.layers
        depth, fitted = values.get("protocol.layers", default_depth), dict(values)
        for key, value in values.items():
            items = str(value).split("/")
            if self.declared[key].get("spread") and len(items) == default_depth > 1:
                fitted[key] = "/".join((items + [min(items, key=float)] * depth)[:depth])
        return fitted

    def apply_values(self, values: Values) -> RunSpec:
        """Raises UsageError if the method refuses them, or would make another claim."""
        spec, (shared, settings) = self._spec, split_values(self.fit_to_depth(values))
        protocol = replace(spec.protocol, **parse_settings(Protocol, shared, ""))
        method: Any = spec.method
        try:
            method = replace(method, **parse_settings(type(method), settings, ""))
        except ValueError as error:
            raise UsageError(str(error)) from None
        method = configure_method(method, protocol, get_layer_classes(spec.method))
        if method.claim != spec.method.claim:
            raise UsageError(f"these settings make it {method.claim}, not {spec.method.claim}")
        identity = replace(
            spec.identity,
            settings=get_settings(method, changed_only=True),
            protocol=get_settings(protocol, changed_only=True),
        )
        return replace(spec, identity=identity, method=method, protocol=protocol)


def propose_values(
    candidates: dict[str, list[Any]], trials: Sequence[Trial], seed: int
) -> Values | None:
    """Values that no trial has had, or None if there are none.

    They depend on the arguments alone, so a resumed search goes on as if it had never stopped.
    """
    tried = [trial.values for trial in trials]
    if len(tried) >= prod(map(len, candidates.values())):
        return None
    rng = random.Random(f"{seed}/{len(trials)}")
    if len(trials) < _INITIAL_TRIALS:
        indices = _get_sobol_indices(candidates, max(len(trials) - 1, 0), seed)
    else:
        indices = _sample_tpe_indices(candidates, trials, rng.getrandbits(32))
    values = {key: choices[indices[key]] for key, choices in candidates.items()}
    while values in tried:
        key = rng.choice(list(candidates))
        values[key] = rng.choice(candidates[key])
    return values


def _get_sobol_indices(candidates: dict[str, list[Any]], index: int, seed: int) -> dict[str, int]:
    """Point `index` of a shifted Sobol sequence. A few independent draws would leave large gaps.

    A setting's shift depends on its name, so all methods try the same shared settings.
    """
    point = Sobol(len(candidates), scramble=False).random_base2(index.bit_length())[index]
    return {
        key: int((x + random.Random(f"{seed}/{key}").random()) % 1 * len(choices))
        for (key, choices), x in zip(candidates.items(), point, strict=True)
    }


def _sample_tpe_indices(
    candidates: dict[str, list[Any]], trials: Sequence[Trial], seed: int
) -> dict[str, int]:
    distributions: dict[str, BaseDistribution] = {
        key: IntDistribution(0, len(choices) - 1)
        if is_ordered(choices)
        else CategoricalDistribution(range(len(choices)))
        for key, choices in candidates.items()
    }
    sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=seed)
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # it announces every new study
    study = optuna.create_study(direction="maximize", sampler=sampler)
    optuna.logging.set_verbosity(verbosity)
    study.add_trials(
        optuna.trial.create_trial(
            params={key: choices.index(trial.values[key]) for key, choices in candidates.items()},
            distributions=distributions,
            value=_NO_SCORE if trial.valid_score is None else trial.valid_score,
        )
        for trial in trials
    )
    return study.ask(distributions).params


def split_values(values: Values) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the protocol, and the method's."""
    parts: dict[str, dict[str, Any]] = {"protocol": {}, "settings": {}}
    for key, value in values.items():
        part, name = key.split(".")
        parts[part][name] = value
    return parts["protocol"], parts["settings"]


def to_toml_value(value: Any) -> Any:
    """A value as an experiment file gives it."""
    return (
        "auto"
        if value is None
        else format_value(value)
        if isinstance(value, list | tuple)
        else value
    )


def is_ordered(values: list[Any]) -> bool:
    return all(map(parse_numbers, values))


def parse_numbers(value: Any) -> tuple[float, ...]:
    """The numbers in a TOML value: none, unless it is a number or several joined by /."""
    try:
        return tuple(map(float, str(value).split("/")))
    except ValueError:
        return ()


def _scale_value(value: Any, factor: float) -> Any:
    if not parse_numbers(value):
        return value
    items = [
        round(int(item) * factor) if item.isdigit() else float(f"{float(item) * factor:.3g}")
        for item in str(value).split("/")
    ]
    return items if isinstance(value, str) else items[0]
