"""Inference with its targets divided among the ranks."""

from collections.abc import Callable

from torch import Tensor

from harness.distributed.group import RankGroup
from harness.training.evaluation import Inference


class SharedInference:
    """Every rank gets all logits, so all of them score alike and stop together."""

    def __init__(
        self, create: Callable[[Tensor], Inference], targets: Tensor, group: RankGroup
    ) -> None:
        share = targets.tensor_split(group.size)[group.rank]
        self._group, self._target_count = group, len(share)
        self._inference = create(share if len(share) else targets[:1])

    def estimate_cost(self) -> int:
        return int(self._group.gather_values(self._inference.estimate_cost()).sum())

    def compute_logits(self) -> Tensor:
        return self._group.concatenate(self._inference.compute_logits()[: self._target_count])
