"""The audit of one method under one choice of settings, as one row per data set and budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

from harness.audit.config import MethodConfig
from harness.audit.conformance import (
    check_coverage,
    check_inference,
    check_predictor,
    check_seeding,
    check_training,
)
from harness.audit.graphs import EDGE_CASES, LARGE, TEST_GRAPHS
from harness.audit.measuring import MAX_MESSAGE_PASSING_DRAWS, measure_errors, use_shared_batch_size
from harness.audit.verdict import Verdict, compute_pooled_verdict, compute_verdict
from harness.data import get_default_split, make_split, open_stored
from harness.errors import UnsupportedError
from harness.plugin.method import trains_network
from harness.plugin.settings import get_settings
from harness.plugin.source import format_error, get_source_files
from harness.records import Hardware, Status
from harness.records.labels import format_value
from harness.records.versions import get_library_versions
from harness.sweep.fingerprint import PluginCode
from harness.tasks.node import NodeTask
from harness.training.calibration import get_size_setting, ignores_budget
from harness.training.protocol import Protocol
from harness.training.task import create_task

type Rows = list[dict[str, Any]]


class Budget(NamedTuple):
    """The mean work to which a sampler is calibrated before it is measured. At most one is set."""

    nodes_per_step: int | None = None
    edges_per_step: int | None = None


@dataclass(frozen=True)
class AuditDataset:
    """A stored data set. Errors are measured on it, and if it is `tested` so is the claim."""

    name: str
    directory: Path
    digest: str
    synthetic: bool
    tested: bool

    def __str__(self) -> str:
        return self.name + " (synthetic)" * self.synthetic

    def load_task(self, seed: int) -> NodeTask:
        data = open_stored(self.directory)
        split = make_split(data, get_default_split(data), seed)
        return create_task(data, split, data.inductive, data.metric, Protocol())[0]


@dataclass(frozen=True)
class AuditSpec:
    config: MethodConfig
    code: PluginCode
    datasets: Sequence[AuditDataset]
    # This configuration's part of the whole audit's `false_alarm_rate`.
    alpha: float
    false_alarm_rate: float
    draws: int
    variance_draws: int
    budgets: Sequence[Budget]
    # What configuring the method has raised: a contract error, or an UnsupportedError.
    setup_error: str = ""
    unsupported_reason: str = ""

    @property
    def block_claim(self) -> str:
        """The method's own claim, which is the one that is tested."""
        is_configurable = not (self.setup_error or self.unsupported_reason)
        return self.config.configure_method().claim if is_configurable else "unknown"

    def bind_to_worker(self, hardware: Hardware, localize: Callable[[Path], Path]) -> Self:
        datasets = [replace(data, directory=localize(data.directory)) for data in self.datasets]
        return replace(self, datasets=datasets)

    def execute(self, on_progress: Callable[[float], None]) -> Rows:
        if self.setup_error:
            return self.create_failure("failed", self.setup_error)
        if self.unsupported_reason:
            return self.create_failure("n/a", self.unsupported_reason)
        try:
            return self._run_checks()
        except UnsupportedError as error:
            return self.create_failure("n/a", format_error(error, ()))

    def create_failure(self, status: Status, message: str) -> Rows:
        """A timeout leaves the audit unfinished, but it shows no broken rule."""
        outcome: dict[str, Any] = {"claim": self.block_claim}
        if status in ("timeout", "n/a"):
            verdict, problems = Verdict(notes=[message]), []
            outcome |= {"status": status, "passed": status == "n/a"}
        else:
            verdict, problems = Verdict(), [message]
        pairs = product(self.datasets, self.budgets)
        return [self._create_row(*pair, verdict, problems) | outcome for pair in pairs]

    def _run_checks(self) -> Rows:
        config, log = self.config, _ProblemLog(get_source_files(self.config.method))
        pairs = list(product(self.datasets, self.budgets))
        if not trains_network(config.method):
            for case in (*TEST_GRAPHS, *EDGE_CASES):
                log.run_check(case, check_predictor, config, case)
            vacuous = Verdict("consistent", notes=["it trains no network, so it draws no blocks"])
            rows = [self._create_row(*pair, vacuous, log.list_problems()) for pair in pairs]
            return [row | {"claim": self.block_claim} for row in rows]
        for case in TEST_GRAPHS:
            log.run_check(case, check_training, config, case)
        if log.locations:  # The other checks need a method that trains.
            return self.create_failure("failed", "\n".join(log.list_problems()))
        for case in TEST_GRAPHS:
            log.run_check(case, check_coverage, config, case)
            log.run_check(case, check_seeding, config, case)
            log.run_check(case, check_inference, config, case)
        for case in (*EDGE_CASES, LARGE):
            log.run_check(case, check_training, config, case)
        alpha = self.alpha / (1 + sum(dataset.tested for dataset, _ in pairs))
        verdict = log.run_check("the audit's graphs", compute_verdict, config, alpha, self.draws)
        verdict = verdict or Verdict()
        results = [log.run_check(pair[0], self._audit_dataset, *pair, alpha) for pair in pairs]
        problems = log.list_problems()
        if verdict.fresh_history_error:
            text = f"with fresh history it must be exact, but in {verdict.fresh_history_error}"
            # A biased method may also drop edges.
            (verdict.notes if self.block_claim == "biased" else problems).append(text)
        claim = config.create_trainer(TEST_GRAPHS[0].create_task()).claim
        if claim != self.block_claim:
            verdict.notes.append("under a nonlinear layer only its blocks claim to be unbiased")
        return [
            self._create_row(*pair, verdict, problems, *(result or ())) | {"claim": claim}
            for pair, result in zip(pairs, results, strict=True)
        ]

    def _audit_dataset(
        self, dataset: AuditDataset, budget: Budget, alpha: float
    ) -> tuple[dict[str, Any], Verdict | None]:
        task, pooled, columns = dataset.load_task(self.config.seed), None, {}
        config = use_shared_batch_size(self.config, task)
        if any(budget):
            try:
                config = config.calibrate(task, **budget._asdict())
            except UnsupportedError as error:
                option, limit = next(item for item in budget._asdict().items() if item[1])
                return {}, Verdict(
                    notes=[f"at {option}={limit} on {dataset}: {format_error(error, ())}"]
                )
            if (name := get_size_setting(config.method)) and not ignores_budget(config.method):
                value = format_value(get_settings(config.method)[name])
                columns["calibrated_setting"] = f"{name}={value}"
        if dataset.tested:
            tested = config if any(budget) else self.config
            pooled = compute_pooled_verdict(tested, task, str(dataset), alpha, self.draws // 10)
        max_draws = self.variance_draws
        if not dataset.tested and any(
            x.lists_entries for x in config.create_trainer(task).model.traits
        ):
            max_draws = min(max_draws, MAX_MESSAGE_PASSING_DRAWS)
        return columns | measure_errors(config, task, max_draws), pooled

    def _create_row(
        self,
        dataset: AuditDataset,
        budget: Budget,
        verdict: Verdict,
        problems: Sequence[str],
        errors: dict[str, Any] | None = None,
        pooled: Verdict | None = None,
    ) -> dict[str, Any]:
        verdicts = [verdict, pooled] if pooled else [verdict]
        bias = next((each.bias for each in verdicts if each.bias), None)
        deviation = next((each.deviation for each in verdicts if each.deviation), None)
        refutation = {"exact": deviation or bias, "unbiased": bias}.get(self.block_claim)
        return (errors or {}) | {
            "method": self.config.method.name,
            "label": self.config.label,
            "block_claim": self.block_claim,
            "verdict": "biased" if bias else verdict.name,
            "exact": verdict.name == "consistent" and not (deviation or bias),
            "refuted": bool(refutation),
            "conforms": not problems,
            "passed": not (refutation or problems),
            "evidence": refutation or bias or "",
            "problems": "\n".join(problems),
            "notes": "\n".join(verdict.notes + (pooled.notes if pooled and not errors else [])),
            "draws": sum(each.draws for each in verdicts),
            "false_alarm_rate": self.false_alarm_rate,
            "keeps_history": verdict.keeps_history,
            "detectable_bias": verdict.detectable.get("block"),
            "detectable_entry_bias": verdict.detectable.get("entry"),
            "detectable_output_bias": verdict.detectable.get("output"),
            "dataset": dataset.name,
            "synthetic": dataset.synthetic,
            "dataset_verdict": pooled.name if pooled and errors else "",
            "dataset_detectable_bias": pooled.detectable.get("block") if pooled else None,
            "status": "ok",
            "layer": self.config.protocol.layer or "",
            "layers": self.config.protocol.layers,
            "source_digest": self.code.source_digest,
            "seed": self.config.seed,
            "versions": " ".join(map("=".join, get_library_versions().items())),
            "dataset_digest": dataset.digest,
            "node_budget": budget.nodes_per_step,
            "edge_budget": budget.edges_per_step,
        }


class _ProblemLog:
    """Each distinct error of a plugin, with the first graph on which it was raised."""

    def __init__(self, plugin_files: set[str]) -> None:
        self._plugin_files = plugin_files
        self.locations: dict[str, object] = {}

    def run_check[T](self, location: object, check: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return check(*arguments)
        except UnsupportedError:
            raise
        except (Exception, SystemExit) as error:
            self.locations.setdefault(format_error(error, self._plugin_files), location)
            return None

    def list_problems(self) -> list[str]:
        return [f"{problem}, on {location}" for problem, location in self.locations.items()]
