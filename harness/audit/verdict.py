"""Drawing until a bias is shown, or ruled out, or the draws are exhausted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from harness.audit.blocks import BlockTrial
from harness.audit.config import MethodConfig
from harness.audit.downscale_settings import downscale_settings, find_small_batch_setting
from harness.audit.epochs import EpochTrial
from harness.audit.forward import ForwardTrial
from harness.audit.graphs import EDGE_CASES, HUBS, LARGE, MINIMAL_GRAPHS, TEST_GRAPHS, GraphCase
from harness.audit.high_degree import HighDegreeTrial
from harness.audit.trial import Key, Kind, Trial
from harness.tasks.node import NodeTask
from harness.training.trainer import Trainer

# "Consistent" means that these relative biases are ruled out, in every layer that samples.
TOLERANCES: dict[Kind, float] = {"block": 0.02, "entry": 0.15, "output": 0.05}
# Every graph gets these rounds, the pilot included, whatever the others have shown.
MIN_ROUNDS = 4
# An adaptive sampler is tested after it has adapted for this long.
WARM_UP_EPOCHS = 2
_PROBE_DRAWS = 4
_SHRINKING_DRAWS = 5000
# A block trial and a forward trial on each test graph, and the two of `_create_fixed_trials`.
_NUM_TRIALS = 2 * len(TEST_GRAPHS) + 2


@dataclass
class Verdict:
    name: Literal["consistent", "biased", "inconclusive"] = "inconclusive"
    draws: int = 0
    # The smallest bias that is ruled out, in the layer where that is largest.
    detectable: dict[Kind, float] = field(default_factory=dict)
    # Where the bias shows, and where a draw first differed from the exact value.
    bias: str | None = None
    deviation: str | None = None
    # Where a layer that reads history was inexact although that history was fresh.
    fresh_history_error: str | None = None
    keeps_history: bool = False
    notes: list[str] = field(default_factory=list)

    def set_bias(self, finding: str) -> None:
        self.name, self.bias, self.detectable, self.notes = "biased", finding, {}, []


def compute_verdict(config: MethodConfig, alpha: float, max_draws: int) -> Verdict:
    """Return the verdict on the audit's own graphs."""
    alpha /= _NUM_TRIALS
    downscaled = {case: downscale_settings(config, case.create_task()) for case in TEST_GRAPHS}
    pairs = [create_trials(downscaled[case], case, alpha) for case in TEST_GRAPHS]
    trials: list[Trial] = [trial for pair in pairs for trial in pair]
    verdict = _draw_until_decided(trials, config, max_draws)
    errors = [forward.find_fresh_history_error(_PROBE_DRAWS) for _, forward in pairs]
    verdict.fresh_history_error = next(filter(None, errors), None)
    verdict.keeps_history = any(forward.keeps_history for _, forward in pairs)
    if config.configure_method().claim != "biased":
        refuter = next((trial for trial in trials if trial.find_bias()), None)
        size = refuter.trainer.method.graph.num_nodes if refuter else np.inf
        for case in sorted((*MINIMAL_GRAPHS, *EDGE_CASES, TEST_GRAPHS[0]), key=lambda x: x.nodes):
            if case.nodes < size and _find_refutation(case, config, verdict, alpha, refuter):
                break
    fixed_trials = _create_fixed_trials(config, downscaled[HUBS], alpha)
    while not verdict.bias and verdict.draws < max_draws and (trial := next(fixed_trials, None)):
        _run_fixed_trial(trial, verdict)
    if verdict.name == "consistent" and verdict.draws >= max_draws and next(fixed_trials, None):
        verdict.name = "inconclusive"
        verdict.notes.append(_describe_exhaustion(verdict))
    return verdict


def compute_pooled_verdict(
    config: MethodConfig, task: NodeTask, location: str, alpha: float, draws: int
) -> Verdict:
    """Return the verdict on a data set, from the blocks alone and with no setting lowered."""
    trial = BlockTrial(_create_warm_trainer(config, task), location, alpha)
    trial.draw_statistics(_PROBE_DRAWS)
    if not trial.deviations:  # Exact blocks of a large graph are too costly to draw by the hundred.
        trial.round_size = _PROBE_DRAWS
    return _draw_until_decided([trial], config, draws, ["block"])


def create_trials(
    config: MethodConfig, case: GraphCase, alpha: float
) -> tuple[BlockTrial, ForwardTrial]:
    trainer = _create_warm_trainer(config, case.create_task())
    location = f"{case} as {config.label}"
    return BlockTrial(trainer, location, alpha), ForwardTrial(trainer, location, alpha)


def _create_fixed_trials(
    config: MethodConfig, hubs_config: MethodConfig, alpha: float
) -> Iterator[Trial]:
    """Yield the trials that get MIN_ROUNDS, and have no tolerance to meet."""
    small_batches = hubs_config.with_settings(find_small_batch_setting(config, HUBS.create_task()))
    for trial_class, each, case in (
        (EpochTrial, small_batches, HUBS),
        (HighDegreeTrial, config, LARGE),
    ):
        trainer = _create_warm_trainer(each, case.create_task())
        yield trial_class(trainer, f"{case} as {each.label}", alpha)


def _run_fixed_trial(trial: Trial, verdict: Verdict) -> None:
    statistics = trial.draw_statistics(_PROBE_DRAWS)
    loss_deviations, loss_masses = statistics.get(("loss", 0), np.zeros((2, 1)))
    is_random = trial.deviations or (abs(loss_deviations) > 1e-4 * loss_masses).any()
    for _ in range(MIN_ROUNDS if is_random else 0):
        if not trial.find_bias():
            trial.run_round()
    verdict.draws += trial.draws
    verdict.deviation = verdict.deviation or _find_deviation([trial])
    if finding := trial.find_bias():
        verdict.set_bias(finding)


def _draw_until_decided(
    trials: Sequence[Trial],
    config: MethodConfig,
    max_draws: int,
    kinds: Sequence[Kind] = tuple(TOLERANCES),
) -> Verdict:
    def count_draws() -> int:
        return sum(trial.draws for trial in trials)

    def get_detectable_biases() -> dict[Key, float]:
        keys = {
            key for t in trials for key in t.tests if key[0] in kinds and key[1] in t.deviations
        }
        return {key: min(t.get_detectable_bias(key) for t in trials) for key in sorted(keys)}

    def select_next_trial() -> Trial | None:
        for trial in trials:
            min_rounds = MIN_ROUNDS if trial.deviations else 1
            if trial.layers and trial.draws < trial.round_size * min_rounds:
                return trial
        for key, bias in get_detectable_biases().items():
            if bias >= TOLERANCES[key[0]]:
                candidates = [t for t in trials if key in t.tests and key[1] in t.deviations]
                return min(candidates, key=lambda t: (t.get_detectable_bias(key), t.draws))
        return None

    finding = None
    while not finding and (trial := select_next_trial()) and count_draws() < max_draws:
        trial.run_round()
        finding = trial.find_bias()
    verdict = Verdict(draws=count_draws(), deviation=_find_deviation(trials))
    for (kind, _), bias in get_detectable_biases().items():
        verdict.detectable[kind] = max(bias, verdict.detectable.get(kind, 0))
    sampled = {layer for trial in trials for layer in trial.deviations}
    if finding:
        verdict.set_bias(finding)
    elif select_next_trial():
        verdict.notes.append(_describe_exhaustion(verdict))
    elif trials[0].layers and not sampled and config.configure_method().claim == "unbiased":
        verdict.notes.append("nothing was sampled, so nothing was tested; lower its sample sizes")
    else:
        verdict.name = "consistent"
        if sampled and (unsampled := sorted(set(trials[0].layers) - sampled)):
            verdict.notes.append(f"nothing was sampled in layer {_format_layers(unsampled)}")
        tested = {layer for trial in trials for kind, layer in trial.tests if kind == "output"}
        if "output" in kinds and (untested := sorted(sampled - tested)):
            verdict.notes.append(
                f"only the blocks could be tested in layer {_format_layers(untested)}"
            )
    return verdict


def _find_refutation(
    case: GraphCase, config: MethodConfig, verdict: Verdict, alpha: float, refuter: Trial | None
) -> bool:
    """Look for a refutation on one more graph, and write it to the verdict.

    A few draws show support violations and deviations. A test runs only to reproduce a known bias.
    """
    is_exact, is_edge_case = config.configure_method().claim == "exact", case in EDGE_CASES
    try:
        lowered = config if is_edge_case else downscale_settings(config, case.create_task())
        trials = create_trials(lowered, case, alpha)
        if refuter and not (is_exact or is_edge_case):
            same_type = [trial for trial in trials if type(trial) is type(refuter)]
            if finding := _draw_until_decided(same_type, config, _SHRINKING_DRAWS).bias:
                verdict.set_bias(finding)
                return True
        for trial in trials:
            trial.draw_statistics(_PROBE_DRAWS)
    except Exception:  # The conformance checks report the graphs that a plugin fails on.
        return False
    for trial in trials:
        if trial.support_violation:
            verdict.set_bias(trial.add_location(trial.support_violation))
        if is_exact and trial.deviations:
            verdict.deviation = _find_deviation([trial])
        if trial.support_violation or (is_exact and trial.deviations):
            return True
    return False


def _find_deviation(trials: Sequence[Trial]) -> str | None:
    return next((t.add_location(text) for t in trials for text in t.deviations.values()), None)


def _create_warm_trainer(config: MethodConfig, task: NodeTask) -> Trainer:
    trainer = config.create_trainer(task, hidden=8)
    for _ in range(WARM_UP_EPOCHS):
        trainer.train_epoch()
    return trainer


def _describe_exhaustion(verdict: Verdict) -> str:
    return f"{verdict.draws:,} draws left it open; allow more with --draws"


def _format_layers(layers: Sequence[int]) -> str:
    return " and ".join(map(str, layers))
