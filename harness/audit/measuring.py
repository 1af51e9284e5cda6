"""What no claim covers: the variance and bias of one step's gradient and logits.

With g a batch's gradient and g_T the exact gradient on the same targets T, the sampling variance
is that of g - g_T, and the target variance that of g_T. Both are relative to the squared norm of
the full-batch gradient.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from harness.audit.config import MethodConfig
from harness.audit.gradients import BatchSource, compute_gradient, create_exact_batch
from harness.audit.moments import RowErrors, RunningVariance
from harness.audit.reference import follow_trajectory, load_weights, train_reference
from harness.plugin.method import DEFAULT_BATCH_SIZE, get_hook
from harness.plugin.settings import get_settings
from harness.tasks.node import NodeTask
from harness.training.step import Work
from harness.training.trainer import Trainer

TRAINING_STEPS = 50
# Drawing stops when each confidence interval is within this fraction of its variance.
RELATIVE_MARGIN = 0.05
MIN_DRAWS, MAX_DRAWS = 64, 1000
# A layer that makes a message per entry, as PyG's do, takes 20 times as long. Unless the user has
# named the data set, it gets this many draws.
MAX_MESSAGE_PASSING_DRAWS = 24
# The samples are kept as means of this many draws, for paired comparisons.
GROUP_SIZE = 8
# The column prefix of the measurements at the initial weights. Those at the trained have none.
INITIAL_PREFIX = "initial_"


def measure_errors(
    config: MethodConfig,
    task: NodeTask,
    max_draws: int = MAX_DRAWS,
    training_steps: int = TRAINING_STEPS,
    include_initial: bool = True,
) -> dict[str, Any]:
    """Return the audit's measured columns, at the reference model's initial and trained weights."""
    config = replace(config, protocol=replace(config.protocol, dropout=0.0, input_dropout=0.0))
    trainer = config.create_trainer(task)
    source = BatchSource(trainer.method)
    model_name, trajectory = train_reference(config, trainer, training_steps)
    load_weights(trainer, trajectory[0])
    columns: dict[str, Any] = {
        "reference_model": model_name,
        "shared_batch_size": source.batch_size if source.shares_targets else None,
    }
    if include_initial:
        initial = _measure_at_weights(trainer, source, max_draws)
        columns |= {INITIAL_PREFIX + name: value for name, value in initial.items()}
    else:
        compute_gradient(trainer, next(iter(source)))  # Initialises any history.
    follow_trajectory(trainer, trajectory)
    return columns | _measure_at_weights(trainer, source, max_draws)


def use_shared_batch_size(config: MethodConfig, task: NodeTask) -> MethodConfig:
    """Replace the method's default `batch_size` by the shared one, if it takes given targets."""
    size = get_settings(config.method).get("batch_size")
    if not isinstance(size, int) or size == DEFAULT_BATCH_SIZE or "batch_size" in config.settings:
        return config
    resized = replace(config, method=replace(config.method, batch_size=DEFAULT_BATCH_SIZE))  # type: ignore[type-var]
    if get_hook(config.method, "batches") is None:
        return resized
    return resized if BatchSource(resized.create_trainer(task).method).shares_targets else config


def _measure_at_weights(trainer: Trainer, source: BatchSource, max_draws: int) -> dict[str, Any]:
    method, train = trainer.method, trainer.method.train
    full = compute_gradient(trainer, create_exact_batch(method, train))
    scale = max(float(full.gradient @ full.gradient), 1e-30)
    sampling, target, total = (RunningVariance(scale) for _ in range(3))
    logit_errors, work = RowErrors(full.logits), Work()
    train_indices = train.new_zeros(method.graph.num_nodes)
    train_indices[train] = torch.arange(len(train), device=train.device)
    for batch in source:
        step, logits, gradient = compute_gradient(trainer, batch)
        work += step.work
        logit_errors.add(train_indices[step.targets], logits)
        exact = full.gradient
        is_full_batch = len(step.targets) == len(train) == len(step.targets.unique())
        if step.loss_weights is not None or not is_full_batch:
            exact_batch = create_exact_batch(method, step.targets, step.loss_weights)
            exact = compute_gradient(trainer, exact_batch).gradient
        sampling.add(gradient - exact)
        target.add(exact - full.gradient)
        total.add(gradient - full.gradient)
        if _should_stop([sampling, target], max_draws):
            break
    work, num_draws = work.to_host(), len(sampling.samples)
    group_means = np.reshape(sampling.samples, (-1, GROUP_SIZE)).mean(1)
    return {
        **_format_interval("sampling_variance", sampling),
        **_format_interval("target_variance", target),
        **dict(zip(("logit_bias", "logit_variance"), logit_errors.estimate(), strict=True)),
        # Uniform targets add no bias, so leaving them out only lowers the noise.
        "gradient_bias": (sampling if source.shares_targets else total).estimate_bias(),
        "gradient_variance": total.estimate()[0],
        "variance_draws": num_draws,
        "variance_samples": " ".join(f"{mean:.4g}" for mean in group_means),
        "empty_row_share": work.empty_rows / max(work.block_rows, 1),
        "nodes_per_step": work.nodes / (num_draws + 1),
        "edges_per_step": work.edges / (num_draws + 1),
    }


def _should_stop(variances: list[RunningVariance], max_draws: int) -> bool:
    num_draws = len(variances[0].samples)
    if num_draws == 0 or num_draws % GROUP_SIZE:
        return False
    estimates = [variance.estimate() for variance in variances]
    if num_draws + GROUP_SIZE > max_draws or not any(value for value, _ in estimates):
        return True
    is_imprecise = any(margin > RELATIVE_MARGIN * value for value, margin in estimates)
    return num_draws >= MIN_DRAWS and not is_imprecise


def _format_interval(name: str, variance: RunningVariance) -> dict[str, float]:
    value, margin = variance.estimate()
    return {name: value, f"{name}_low": max(value - margin, 0), f"{name}_high": value + margin}
