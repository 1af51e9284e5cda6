"""Auditing methods, from Python and from a plugin's own tests."""

from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

from pandas import DataFrame
from rich.console import Console
from rich.progress import track

from harness.arguments import as_list
from harness.audit.config import MethodConfig
from harness.audit.job import AuditDataset, AuditSpec, Budget, Rows
from harness.audit.measuring import GROUP_SIZE, MAX_DRAWS
from harness.audit.store import AuditStore, create_frame
from harness.audit.text import list_findings
from harness.data import get_default_split, load_dataset, make_split, store_dataset
from harness.errors import UnsupportedError, UsageError
from harness.nn.binding import parse_layer
from harness.plugin.layer import Layer
from harness.plugin.method import Method
from harness.plugin.registry import MethodSpec, Registry
from harness.plugin.settings import parse_settings
from harness.plugin.source import format_error, get_source_files
from harness.sweep.cpu import count_usable_cpus
from harness.sweep.executor import LocalExecutor
from harness.sweep.experiment import split_layers
from harness.sweep.fingerprint import create_capture_cache
from harness.sweep.machine import describe_hardware
from harness.training.devices import choose_device
from harness.training.protocol import Protocol

DRAWS = 100_000
FALSE_ALARM_RATE = 0.001


def run_audit(
    methods: MethodSpec | Iterable[MethodSpec] = (),
    datasets: Any = (),
    *,
    plugins: str | Path | Iterable[str | Path] = (),
    layers: int = Protocol.layers,
    layer: str | type[Layer] | list[str | type[Layer]] | None = None,
    nodes_per_step: int | Iterable[int] = (),
    edges_per_step: int | Iterable[int] = (),
    seed: int = 0,
    draws: int = DRAWS,
    variance_draws: int | None = None,
    false_alarm_rate: float = FALSE_ALARM_RATE,
    device: str = "cpu",
    workers: int | None = None,
    timeout: float | None = None,
    out: str | Path | None = None,
    data_dir: str | Path | None = None,
    progress: bool = True,
) -> DataFrame:
    """Audits methods, and returns one row for each of their settings, layer, data set and budget.

    Args:
        methods: One or a list of: "name:key=value,...", "all", or a Method class or instance.
            By default those of `plugins`, or without any, all. A method that is given no settings
            is also audited under its `audit_settings`.
        datasets: Data sets, as `run` takes them, on which to test the claim too and to measure
            the errors. Without any, the errors are measured on `demo`.
        layer: One or a list of layers to audit each method with. By default, its paper's.
        nodes_per_step, edges_per_step: One or a list of budgets. Each sampler is calibrated to
            each of them, as for `run`, before its variance is measured.
        draws: The most for one verdict on the audit's own graphs. A data set gets a tenth.
        variance_draws: The most batches for one variance. By default 1,000, or a hundredth of
            `draws` if that is less.
        false_alarm_rate: The chance that any true claim in the whole audit is refuted.
        device: "cpu", "cuda" or "auto". Both draw the same batches, and the CPU is quicker on
            graphs as small as the audit's own.
        workers: Processes, by default one a core. With 0 the audit runs in this process.
        timeout: The seconds that a worker may spend on one choice of settings.
        out: A directory for the tables, the rows as CSV, and the figure of error against cost.
            They keep the rows of earlier audits, and an interrupted audit resumes from there.
    """
    layer_names, layer_classes = split_layers(layer)
    if variance_draws is None:
        variance_draws = max(min(MAX_DRAWS, draws // 100), GROUP_SIZE)
    _validate_options(seed, draws, variance_draws, false_alarm_rate, workers, timeout)
    budgets = [
        Budget(**parse_settings(Protocol, {name: value}, ""))
        for name, values in zip(Budget._fields, (nodes_per_step, edges_per_step), strict=True)
        for value in as_list(values)
    ]
    protocols = [
        Protocol(**parse_settings(Protocol, {"layers": layers, "layer": name}, ""))
        for name in dict.fromkeys(layer_names or [None])
    ]
    registry = Registry(as_list(plugins))
    for layer_class in layer_classes:
        registry.add_plugins(layer_class)
    from_files = [name for name in registry.methods if name not in registry.installed]
    selected = registry.select(as_list(methods) or from_files or ["all"])
    variants = [
        variant
        for method, protocol in product(selected, protocols)
        for variant in _list_variants(
            MethodConfig(
                method,
                protocol,
                seed,
                choose_device(device),
                _select_layer(method, protocol, registry),
            )
        )
    ]
    capture_code = create_capture_cache()
    loaded = [_load_dataset(source, data_dir, seed, tested=True) for source in as_list(datasets)]
    loaded = loaded or [_load_dataset("demo", data_dir, seed, tested=False)]
    alpha = false_alarm_rate / len(variants)
    specs = [
        AuditSpec(
            config,
            capture_code(type(config.method), *(config.layer_classes or {}).values()),
            loaded,
            alpha,
            false_alarm_rate,
            draws,
            variance_draws,
            list(dict.fromkeys(budgets)) or [Budget()],
            *errors,
        )
        for config, *errors in variants
    ]
    store = None if out is None else AuditStore(Path(out))
    results = {id(spec): rows for spec in specs if store and (rows := store.find_rows(spec))}
    pending = [spec for spec in specs if id(spec) not in results]
    console = Console(stderr=True)
    hidden = not (progress and console.is_terminal)
    finished = _execute_specs(pending, workers, timeout)
    for spec, rows in track(
        finished, "audit", len(pending), console=console, transient=True, disable=hidden
    ):
        results[id(spec)] = rows
        if store:
            store.save_rows(spec, rows)
    frame = create_frame([row for spec in specs for row in results[id(spec)]])
    if store:
        store.write_outputs(frame)
    return frame


def assert_passes_audit(methods: Any = (), datasets: Any = (), **options: Any) -> DataFrame:
    """For a plugin's tests: fails unless it conforms and its claim is tested and not refuted.

    Takes the arguments of `run_audit`, and runs in this process unless `workers` is given.
    """
    __tracebackhide__ = True
    options = {"workers": 0, "progress": False} | options
    frame = run_audit(methods, datasets, **options)
    untested = (frame["verdict"] == "inconclusive") & (frame["block_claim"] != "biased")
    if len(failed := frame[~frame["passed"] | untested]):
        raise AssertionError("\n".join(list_findings(failed)))
    return frame


def _execute_specs(
    specs: list[AuditSpec], workers: int | None, timeout: float | None
) -> Iterator[tuple[AuditSpec, Rows]]:
    if workers == 0:
        yield from ((spec, spec.execute(lambda _: None)) for spec in specs)
        return
    # One thread a worker: the audit's graphs are too small to gain from more.
    hardware = [describe_hardware("cpu", 1)] * min(workers or count_usable_cpus(), len(specs))
    with LocalExecutor(hardware, timeout) as executor:
        yield from executor.run(specs)


def _list_variants(config: MethodConfig) -> Iterator[tuple[MethodConfig, str, str]]:
    """`config` and its `audit_settings`, each with its setup error and unsupported reason."""
    method = config.method
    for settings in [{}, *(() if config.settings else method.audit_settings)]:
        variant = config
        try:
            variant = config.with_settings(settings)
            variant.configure_method()
        except UnsupportedError as error:
            if not settings:  # The user did not ask for the audit_settings that a layer rules out.
                yield variant, "", format_error(error, ())
        except Exception as error:
            is_rejected = type(error) is UsageError and (settings == {} or variant is not config)
            if is_rejected and not settings:  # The user's own settings, depth or layer.
                raise
            if not (is_rejected and config.protocol != Protocol()):
                prefix = f"audit_settings {settings}: " if settings else ""
                yield variant, prefix + format_error(error, get_source_files(method)), ""
        else:
            yield variant, "", ""


def _select_layer(method: Method, protocol: Protocol, registry: Registry) -> dict[str, type[Layer]]:
    """Only the layer in use travels to the worker, and is part of the verdict's key."""
    layer_class = parse_layer(method, protocol, registry.layers).layer_class
    return {layer_class.name: layer_class}


def _load_dataset(
    source: Any, data_dir: str | Path | None, seed: int, tested: bool
) -> AuditDataset:
    dataset = load_dataset(source, data_dir)
    make_split(
        dataset, get_default_split(dataset), seed
    )  # Too few labels are not a plugin's fault.
    return AuditDataset(
        dataset.name, store_dataset(dataset), dataset.digest, dataset.synthetic, tested
    )


def _validate_options(
    seed: int,
    draws: int,
    variance_draws: int,
    false_alarm_rate: float,
    workers: int | None,
    timeout: float | None,
) -> None:
    for name, value, is_valid, rule in (
        ("seed", seed, seed >= 0, "at least 0"),
        ("draws", draws, draws >= 1, "at least 1"),
        ("variance_draws", variance_draws, variance_draws >= GROUP_SIZE, f"at least {GROUP_SIZE}"),
        ("false_alarm_rate", false_alarm_rate, 0 < false_alarm_rate < 1, "between 0 and 1"),
        ("workers", workers, workers is None or workers >= 0, "at least 0"),
        ("timeout", timeout, timeout is None or timeout > 0, "above 0"),
    ):
        if not is_valid:
            raise UsageError(f"{name}={value} is impossible; it must be {rule}")
    if timeout and workers == 0:
        raise UsageError("a timeout needs a worker process, so workers cannot be 0")
