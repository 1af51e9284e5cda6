"""Choosing the remote feature rows that a rank keeps, by how often its batches would read them."""

from itertools import chain, islice

import torch
from torch import Tensor

from harness.distributed.loader import RankLoader, list_feature_nodes
from harness.distributed.ownership import Ownership
from harness.plugin.method import Method
from harness.plugin.rng import Rng
from harness.tasks.task import Task

# The visits are counted over this many epochs, or steps if that is less.
_MAX_EPOCHS, _MAX_STEPS = 4, 256


def choose_cached_nodes(
    task: Task, sampler: Method, loader: RankLoader, ownership: Ownership, fraction: float
) -> Tensor:
    """Return at most `fraction` of all nodes, in ascending order."""
    visit_counts = torch.zeros(len(ownership.owners), dtype=torch.int16)
    capacity = int(fraction * len(visit_counts))
    rng = Rng(sampler.seed, "cache")
    batches = chain.from_iterable(task.draw_batches(sampler, rng) for _ in range(_MAX_EPOCHS))
    with torch.random.fork_rng(devices=[]):
        for batch in islice(batches, _MAX_STEPS if capacity else 0):
            step = loader.load_share(batch)
            # An index that repeats is incremented once.
            visit_counts[torch.cat([nodes.long() for nodes in list_feature_nodes(step)])] += 1
    visit_counts[ownership.nodes] = 0
    visited = visit_counts.nonzero().squeeze(1)
    # Of equally often visited nodes, those with more neighbours are likelier to be drawn again.
    degrees = sampler.graph.degrees[visited]
    priorities = visit_counts[visited] + degrees.double() / (degrees + 1)
    return visited[priorities.topk(min(capacity, len(visited))).indices].sort().values
