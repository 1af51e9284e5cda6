"""Letting each rank sample for its own targets only, where that gives the same steps.

Draws are functions of node ids, so a sampler that treats each row on its own gives a share of the
targets the blocks that it would cut from the whole batch. One that looks at all rows together,
such as LADIES, does not, and then every rank samples the whole batch.
"""

from copy import copy
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from harness.distributed.loader import RankLoader
from harness.distributed.ownership import Ownership
from harness.kernels import Csr
from harness.plugin.block import Batch
from harness.plugin.method import Method, get_hook
from harness.plugin.rng import Rng
from harness.tasks.node import NodeTask
from harness.tasks.task import Task
from harness.training.step import Step

_PROBED_BATCH_COUNT = 3


def restrict_sampling(method: Method, ownership: Ownership) -> Method:
    """Return a stand-in whose batches have all targets, and blocks for this rank's only."""

    def sample_batch(targets: Tensor, rng: Rng) -> Batch:
        own_targets = targets[ownership.is_owned(targets)]
        batch = method.sample_batch(own_targets if len(own_targets) else targets[:1], rng)
        return replace(batch, targets=targets)

    restricted = copy(method)
    restricted.sample_batch = sample_batch  # type: ignore[method-assign]
    return restricted


def can_restrict_sampling(task: Task, loader: RankLoader, ownership: Ownership) -> bool:
    """Return whether both ways give every rank the same steps on a few batches."""
    method = loader.method
    # A link batch's blocks must exclude all of its positive edges.
    if not isinstance(task, NodeTask) or get_hook(method, "batches") or get_hook(method, "observe"):
        return False

    def list_tensors(sampler: Method) -> list[Tensor]:
        batches = task.draw_batches(sampler, Rng(method.seed, "probe"))
        with torch.random.fork_rng(devices=[]):
            steps = map(loader.load_share, islice(batches, _PROBED_BATCH_COUNT))
            return [tensor for step in steps for tensor in _list_step_tensors(step)]

    expected = list_tensors(copy(method))
    try:
        actual = list_tensors(restrict_sampling(copy(method), ownership))
    except Exception:  # Such as loss weights, which then cover only the rank's targets.
        actual = []
    is_equal = len(actual) == len(expected) and all(map(torch.equal, actual, expected))
    return bool(ownership.group.gather_values(is_equal).all())


def _list_step_tensors(step: Step) -> list[Tensor]:
    matrices: list[Csr | None] = [hop.block.matrix for hop in step.hops if hop.block]
    matrices.append(step.input_weights)
    matrices += [term for access in step.histories.values() for term in access.terms]
    tensors = [hop.sources for hop in step.hops]
    return tensors + [x for m in matrices if m is not None for x in (m.indptr, m.indices, m.values)]
