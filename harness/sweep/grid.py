"""From the points of a grid to run specs. Every mistake is found here, before any run."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from harness.data import (
    METRICS,
    SPLITS,
    Dataset,
    check_source,
    describe_split,
    get_default_split,
    load_dataset,
    make_split,
    open_stored,
    store_dataset,
)
from harness.data.link_split import check_link_metric, make_link_split, read_link_split
from harness.errors import UnsupportedError, UsageError, create_unknown_name_error
from harness.nn.binding import configure_method, parse_layer
from harness.plugin.layer import Layer
from harness.plugin.method import Method, trains_network
from harness.plugin.settings import get_settings, parse_settings
from harness.records import Hardware, Identity
from harness.sweep.experiment_file import prefix_errors
from harness.sweep.fingerprint import PluginCode, capture_plugin_code
from harness.sweep.job import RunSpec
from harness.training.calibration import ignores_budget
from harness.training.devices import check_supported
from harness.training.protocol import TASK_OPTIONS, Protocol

MAX_RUNS = 100_000


class MethodChoice(NamedTuple):
    method: Method
    # The settings that the user gave a value, even the default one.
    fixed_settings: frozenset[str] = frozenset()


@dataclass(frozen=True)
class GridPoint:
    """One point of the grid of one [[runs]] group."""

    datasets: list[Any]
    choices: list[MethodChoice]
    seeds: list[int]
    # The one value that each key of [protocol] and [settings] has here, as it was written.
    protocol: dict[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)
    plugins: list[Path] = field(default_factory=list)
    task: str = "node"
    link_split: Path | None = None
    split: str | None = None
    split_seed: int | None = None
    inductive: bool | None = None
    metric: str | None = None
    tuning: str = ""
    name: str = ""
    error_prefix: str = ""
    # None stands for the installed layers.
    layer_classes: Mapping[str, type[Layer]] | None = None
    # The points of an experiment share a cached one, so that they agree on each plugin's digest.
    capture_code: Callable[..., PluginCode] = capture_plugin_code

    def create_specs(self, hardware: Hardware, data_dir: str | Path | None = None) -> list[RunSpec]:
        """Loads the point's data sets, which nothing before it does."""
        with prefix_errors(self.error_prefix):
            protocol = Protocol(**parse_settings(Protocol, self.protocol, ""))
            check_supported(protocol, hardware.device)
            methods = [self._resolve_method(choice.method, protocol) for choice in self.choices]
            self._validate_task(protocol)
            specs = []
            for source in self.datasets:
                dataset = load_dataset(source, data_dir)
                if self.task == "link":
                    (dataset, split), inductive, metric = self._split_links(dataset), False, "mrr"
                else:
                    dataset, split = self._split_nodes(dataset)
                    inductive, metric = dataset.inductive, dataset.metric
                directory = store_dataset(dataset)
                for method, code, reason in methods:
                    own_protocol = _drop_unused_options(protocol, method)
                    identity = Identity(
                        dataset=dataset.name,
                        split=split,
                        inductive=inductive if self.inductive is None else self.inductive,
                        metric=self.metric or metric,
                        method=method.name,
                        settings=get_settings(method, changed_only=True),
                        protocol=get_settings(own_protocol, changed_only=True),
                        seed=0,
                        hardware=hardware,
                        data_digest=dataset.digest[:16],
                        source_digest=code.source_digest,
                        task=self.task,
                    )
                    rest = method, own_protocol, directory, dataset.synthetic, code, reason
                    specs += [
                        RunSpec(replace(identity, seed=seed), *rest, tuning=self.tuning)
                        for seed in self.seeds
                    ]
            return deduplicate_specs(specs)

    def _resolve_method(self, method: Method, protocol: Protocol) -> tuple[Method, PluginCode, str]:
        """The configured method, its code, and the reason if it does not support the model."""
        layer = parse_layer(method, protocol, self.layer_classes)
        code = self.capture_code(type(method), layer.layer_class)
        try:
            return configure_method(method, protocol, self.layer_classes), code, ""
        except UnsupportedError as error:
            return method, code, " ".join(str(error).split())

    def _validate_task(self, protocol: Protocol) -> None:
        if self.split_seed is not None and self.split_seed < 0:
            raise UsageError(f"split_seed={self.split_seed} is impossible; the least is 0")
        given = get_settings(protocol, changed_only=True)
        given |= {"inductive": self.inductive or None, "link_split": self.link_split}
        for task, name in ("node", "inductive"), ("link", "link_split"):
            for option in (name, *TASK_OPTIONS[task]):
                if task != self.task and given.get(option) is not None:
                    raise UsageError(f"{option} needs --task {task}")
        if self.link_split and self.split not in (None, "public"):
            raise UsageError(f"give either link_split or split={self.split!r}")
        if self.split not in (None, *SPLITS):
            raise create_unknown_name_error("split", self.split, SPLITS)
        if self.metric is not None and self.task == "link":
            check_link_metric(self.metric)
        elif self.metric and self.metric.startswith(("mrr", "hits@")):
            raise UsageError(f"metric={self.metric!r} needs --task link")
        elif self.metric not in (None, *METRICS):
            raise create_unknown_name_error("metric", self.metric, METRICS)
        for source in self.datasets:
            check_source(source)

    def _split_links(self, dataset: Dataset) -> tuple[Dataset, str]:
        """With `link_split` or `split_seed`, the result is a copy that has that split."""
        if self.link_split:
            suffix, split = self.link_split.stem, read_link_split(self.link_split, dataset)
        else:
            kind = self.split or ("public" if dataset.link_split else "random")
            suffix, split = (
                str(self.split_seed),
                make_link_split(dataset, kind, self.split_seed or 0),
            )
            if self.split_seed is None or kind == "public":
                return dataset, kind
        return replace(dataset, name=f"{dataset.name}@links-{suffix}", link_split=split), "public"

    def _split_nodes(self, dataset: Dataset) -> tuple[Dataset, str]:
        """With `split_seed`, the result is a copy whose public split is that seed's split."""
        kind = self.split or get_default_split(dataset)
        split = make_split(dataset, kind, self.split_seed or 0)
        is_fixed = kind in ("public", "full") and len(dataset.public_splits) == 1
        if self.split_seed is None or is_fixed:
            return dataset, kind
        name = f"{dataset.name}@{kind}-{self.split_seed}"
        return replace(dataset, name=name, public=split, more_public=()), "public"


def _drop_unused_options(protocol: Protocol, method: Method) -> Protocol:
    """A run that an option does not change is the same run at each of its values."""
    if ignores_budget(method):
        protocol = replace(protocol, nodes_per_step=None, edges_per_step=None)
    if protocol.world_size == 1 or not trains_network(method):
        protocol = replace(protocol, world_size=1, cache_fraction=None, rank_partitioner=None)
    return protocol


def create_run_specs(
    points: Sequence[GridPoint], hardware: Hardware, data_dir: str | Path | None = None
) -> list[RunSpec]:
    """Each distinct run once, by data set and then by seed.

    An interrupted sweep then compares all methods, and a drift in speed affects all alike.
    """
    specs = deduplicate_specs(s for point in points for s in point.create_specs(hardware, data_dir))
    splits = ((s.data_directory, s.identity.split) for s in specs if s.identity.task == "node")
    for directory, kind in dict.fromkeys(splits):
        _log_absent_classes(open_stored(directory), kind)
    names = list(dict.fromkeys(spec.identity.dataset for spec in specs))
    return sorted(specs, key=lambda spec: (names.index(spec.identity.dataset), spec.identity.seed))


def deduplicate_specs(specs: Iterable[RunSpec]) -> list[RunSpec]:
    """Also checks that no two data sets share a name, by which records know them."""
    unique: dict[str, RunSpec] = {}
    data_digests: dict[str, str] = {}
    for spec in specs:
        identity = spec.identity
        if data_digests.setdefault(identity.dataset, identity.data_digest) != identity.data_digest:
            raise UsageError(f"two different data sets are named {identity.dataset!r}; rename one")
        if identity.key not in unique or spec.tuning:
            unique[identity.key] = spec
    return list(unique.values())


def parse_seeds(seeds: int | Iterable[int]) -> list[int]:
    """From a count or from the seeds themselves."""
    parsed = list(map(int, islice(range(seeds) if isinstance(seeds, int) else seeds, MAX_RUNS + 1)))
    if len(parsed) > MAX_RUNS:
        raise UsageError(f"too many seeds: the limit is {MAX_RUNS:,} runs in one command")
    if not parsed or min(parsed) < 0:
        raise UsageError(f"seeds={seeds} is impossible; the least is 1 seed, numbered from 0")
    return parsed


def _log_absent_classes(dataset: Dataset, kind: str) -> None:
    """The import has already reported them for the default split."""
    if not dataset.is_published and kind != get_default_split(dataset):
        for line in describe_split(dataset, make_split(dataset, kind, 0)):
            logging.getLogger("harness").warning(f"{dataset.name}, {kind} split: {line}")
