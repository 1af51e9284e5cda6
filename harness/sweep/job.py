"""The specification of one run, and its execution."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from harness.data import Dataset, make_split, open_stored
from harness.data.link_split import make_link_split
from harness.distributed.experiment import measure_rank
from harness.distributed.group import RankGroup
from harness.distributed.rendezvous import (
    DEFAULT_RANK_TIMEOUT_S,
    RankLostError,
    Rendezvous,
    report_failure,
)
from harness.errors import UnsupportedError, UsageError
from harness.kernels import backend
from harness.plugin.method import Method, trains_network
from harness.plugin.settings import get_settings
from harness.plugin.source import format_error, get_source_files
from harness.records import (
    MEASUREMENT_VERSION,
    RESULTS_VERSION,
    Hardware,
    Identity,
    Record,
    Status,
    get_timestamp,
)
from harness.records.versions import get_harness_digest, get_library_versions
from harness.sweep.cpu import ContentionMeter
from harness.sweep.fingerprint import PluginCode
from harness.sweep.fork_server import ProcessFailure
from harness.sweep.local_ranks import run_local_ranks
from harness.sweep.machine import select_gpu
from harness.tasks.task import Task
from harness.training.defaults import resolve_protocol
from harness.training.devices import CPU, get_device, run_with_placement_fallback
from harness.training.experiment import Measurement, measure_run
from harness.training.loop import ProgressCallback
from harness.training.memory import is_out_of_memory, limit_device_memory
from harness.training.protocol import RANK_OPTIONS, PlacementName, Protocol
from harness.training.saved_model import Description, SavedModel
from harness.training.task import create_link_task, create_task
from harness.training.trainer import DivergedError

# The options in force that the record and model of a method without a network keep.
_OPTIONS_WITHOUT_NETWORK = ("correct_and_smooth", "layer", "scaling", "placement", "memory_limit")


class Outcome(NamedTuple):
    record: Record
    model: bytes | None = None


@dataclass(frozen=True)
class RunSpec:
    identity: Identity
    method: Method  # configured
    protocol: Protocol
    data_directory: Path
    synthetic: bool
    code: PluginCode
    # Why the method cannot run with this model. Such a spec is recorded as n/a and not executed.
    unsupported_reason: str = ""
    # If set, the run returns its model, which stores this digest of its plugins.
    method_digest: str | None = None
    # A tuning trial. Its `test_score` repeats the validation score: no test label is read.
    validation_only: bool = False
    tuning: str = ""
    # For a run over several ranks. torchrun's executor sets `rendezvous`. Without it the run
    # starts its ranks on this machine.
    rank_timeout_s: float = DEFAULT_RANK_TIMEOUT_S
    rendezvous: Rendezvous | None = None

    def bind_to_worker(self, hardware: Hardware, localize: Callable[[Path], Path]) -> Self:
        identity = replace(self.identity, hardware=hardware)
        return replace(self, identity=identity, data_directory=localize(self.data_directory))

    def execute(self, on_progress: ProgressCallback) -> Outcome:
        if self.protocol.world_size == 1:
            return execute(self, on_progress)
        if self.rendezvous:
            return _execute_rank(self, on_progress, self.rendezvous)
        world_size = self.protocol.world_size
        threads = max(self.identity.hardware.threads // world_size, 1)
        execute_rank = partial(_execute_rank, self, on_progress, threads=threads)
        outcome = run_local_ranks(execute_rank, world_size, self.rank_timeout_s)
        return self.create_failure(*outcome) if isinstance(outcome, ProcessFailure) else outcome

    def create_failure(self, status: Status, message: str) -> Outcome:
        return Outcome(self.create_record(status, message))

    def create_record(self, status: Status, message: str = "") -> Record:
        """A record without a result."""
        return Record(
            identity=self.identity,
            status=status,
            current_since=get_timestamp(),
            synthetic=self.synthetic,
            roles=list(self.method.roles),
            claim="" if self.unsupported_reason else self.method.claim,
            layer=self.protocol.layer or self.method.paper_layer,
            settings=get_settings(self.method),
            protocol={},
            versions=get_library_versions(),
            message=message,
            tuning=self.tuning,
            results_version=RESULTS_VERSION,
            measurement_version=MEASUREMENT_VERSION,
            harness_digest=get_harness_digest(),
        )


def execute(
    spec: RunSpec,
    progress: ProgressCallback,
    measure: Callable[..., Measurement] = measure_run,
    threads: int | None = None,
) -> Outcome:
    identity, protocol, in_force = spec.identity, spec.protocol, dict[str, Any]()
    device = get_device(identity.hardware.device)
    try:
        backend(CPU).set_threads(threads or identity.hardware.threads)
        dataset = open_stored(spec.data_directory)
        if not dataset.digest.startswith(identity.data_digest):
            raise UsageError(f"the data set in {spec.data_directory} was replaced during the sweep")
        limit_device_memory(device, protocol.memory_limit)

        def attempt(placement: PlacementName) -> tuple[Task, Measurement]:
            task, test = _load_task(spec, dataset)
            recipe = resolve_protocol(protocol, spec.method, task)
            in_force.update(asdict(recipe), placement=placement)
            for name in RANK_OPTIONS if recipe.world_size == 1 else ():
                del in_force[name]
            data, contention = device if placement == "device" else CPU, ContentionMeter()
            placed = task.to(data, device), test.to(data)
            measured = measure(*placed, spec.method, recipe, identity.seed, progress)
            result = replace(measured.result, cpu_contention=contention.detect_contention())
            return task, replace(measured, result=result)

        # A rank reads the whole data set only from its file, and keeps just its own rows.
        placement = "disk" if protocol.world_size > 1 else protocol.placement
        task, measured = run_with_placement_fallback(
            device, placement, attempt, dataset.features, protocol.memory_limit
        )
        in_force |= measured.protocol
        if not trains_network(spec.method):
            in_force = {name: in_force[name] for name in _OPTIONS_WITHOUT_NETWORK}
        model = _serialize_model(spec, dataset, task, measured, in_force)
    except RankLostError:
        raise
    except Exception as error:
        failure = spec.create_record(_classify_error(error), _describe_error(error, spec))
        return Outcome(replace(failure, protocol=in_force))
    record = replace(spec.create_record("ok"), protocol=in_force, settings=measured.settings)
    return Outcome(
        replace(record, layer=measured.layer, claim=measured.claim, result=measured.result), model
    )


def _execute_rank(
    spec: RunSpec, progress: ProgressCallback, rendezvous: Rendezvous, threads: int | None = None
) -> Outcome:
    """Execute one rank's part of the run, and report its failure to the other ranks."""
    store, device_type = rendezvous.open_store(), spec.identity.hardware.device
    if device_type == "cuda":
        select_gpu(rendezvous.local_rank)
    if rendezvous.rank:
        spec, progress = replace(spec, method_digest=None), lambda fraction: None
    is_cause = True
    try:
        group = RankGroup(rendezvous, store, device_type)
        outcome = execute(spec, progress, partial(measure_rank, group=group), threads)
    except RankLostError as error:
        outcome, is_cause = spec.create_failure("failed", str(error)), False
    if (record := outcome.record).status != "ok":
        report_failure(store, rendezvous.rank, record.status, record.message, is_cause)
    return outcome


def _load_task(spec: RunSpec, dataset: Dataset) -> tuple[Task, Any]:
    """The task, and the data that gives the record's test score."""
    identity = spec.identity
    if identity.task == "link":
        links = make_link_split(dataset, identity.split, identity.seed)
        task, test = create_link_task(dataset, links, identity.metric, spec.protocol)
        return task, task.valid if spec.validation_only else test
    split = make_split(dataset, identity.split, identity.seed)
    if spec.validation_only:
        split = replace(split, test=split.valid)
    return create_task(dataset, split, identity.inductive, identity.metric, spec.protocol)


def _serialize_model(
    spec: RunSpec, dataset: Dataset, task: Task, measured: Measurement, protocol: dict
) -> bytes | None:
    if spec.method_digest is None:
        return None
    identity = spec.identity
    description = Description(
        method=identity.method,
        method_digest=spec.method_digest,
        settings=get_settings(spec.method),
        settings_in_force=measured.settings,
        protocol=protocol,
        seed=identity.seed,
        dataset=identity.dataset,
        data_digest=dataset.digest,
        synthetic=spec.synthetic,
        split=identity.split,
        inductive=identity.inductive,
        metric=identity.metric,
        valid_score=measured.result.valid_score,
        class_names=list(dataset.class_names or map(str, range(dataset.num_classes))),
        multilabel=dataset.multilabel,
        columns=dataset.feature_columns,
        sparse=task.preprocessing.sparse,
        task=identity.task,
    )
    fitted = task.preprocessing
    return SavedModel(description, measured.weights, fitted.scaler, fitted.anchors).to_bytes()


def _classify_error(error: Exception) -> Status:
    if isinstance(error, DivergedError):
        return "diverged"
    if isinstance(error, UnsupportedError):
        return "n/a"
    return "OOM" if is_out_of_memory(error) else "failed"


def _describe_error(error: Exception, spec: RunSpec) -> str:
    if isinstance(error, DivergedError | UnsupportedError):
        return " ".join(str(error).split())
    paths = {str(file.path) for file in spec.code.files.values()}
    return format_error(error, paths | get_source_files(spec.method))
