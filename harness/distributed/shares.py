"""Each rank's share of a batch. Every rank draws the same batch, and trains on its own targets."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from harness.distributed.ownership import Ownership
from harness.plugin.block import Batch
from harness.tasks.link import LinkBatch


class Share(NamedTuple):
    """`loss_scale` times the share's loss, summed over the ranks, is the whole batch's loss."""

    batch: Batch
    loss_scale: float
    # The indices of the share's targets among those of the whole batch.
    target_indices: Tensor


def select_share(batch: Batch, ownership: Ownership, may_be_empty: bool = True) -> Share:
    """`batch` has its targets and loss weights as tensors. The loader prunes its blocks.

    If the share must not be empty, it gets a target that adds nothing to the loss.
    """
    targets, weights = batch.targets, batch.loss_weights
    assert isinstance(targets, Tensor)
    # A positive pair and its negative go to the owner of the positive's first node.
    pairs = batch.pairs.view(2, -1, 2) if isinstance(batch, LinkBatch) else None
    is_selected = ownership.is_owned(targets if pairs is None else targets[pairs[0, :, 0]])
    loss_scale = float(is_selected.any())
    if not (loss_scale or may_be_empty):
        is_selected[:1] = True
    if pairs is None:
        indices = is_selected.nonzero().squeeze(1)
    else:
        indices, pairs = torch.unique(pairs[:, is_selected].flatten(0, 1), return_inverse=True)
        batch = replace(batch, pairs=pairs)  # type: ignore[call-arg]
    if weights is None:
        loss_scale *= len(indices) / max(len(targets), 1)
    weights = None if weights is None else weights[indices]
    return Share(
        replace(batch, targets=targets[indices], loss_weights=weights), loss_scale, indices
    )
