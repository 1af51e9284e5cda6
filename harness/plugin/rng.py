"""Counter-based random numbers: the same from one seed at any thread count and on any device."""

from collections.abc import Iterator, Sequence
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from harness.errors import PluginError
from harness.kernels import backend


class Distribution:
    """Probabilities in proportion to `weights`. Build it once: each draw then costs O(log n)."""

    def __init__(self, weights: Tensor) -> None:
        cumulative_sum = weights.double().cumsum(0)
        if not (
            len(weights)
            and (weights.min() >= 0) & (cumulative_sum[-1] > 0) & cumulative_sum[-1].isfinite()
        ):
            raise PluginError("a distribution's weights must be finite, not negative, not all 0")
        self.probabilities = weights.double() / cumulative_sum[-1]
        self.cumulative = cumulative_sum / cumulative_sum[-1]


class Rng:
    """A stream of draws, named by the seed and a purpose. Every call advances it."""

    def __init__(self, seed: int, purpose: str = "", device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self._name = f"{seed}/{purpose}"
        self.position = 0  # The number of keys drawn so far.

    def key(self) -> int:
        """63 random bits, to key one call of a kernel."""
        self.position += 1
        digest = blake2b(f"{self._name}/{self.position}".encode(), digest_size=8).digest()
        return int.from_bytes(digest) >> 1

    def uniform_at(self, ids: Tensor) -> Tensor:
        """A number in [0, 1) for each id. Equal ids get the same number."""
        return backend(self.device).draw_uniform(
            ids.to(self.device, torch.int64).contiguous(), self.key()
        )

    def uniform(self, count: int) -> Tensor:
        return self.uniform_at(torch.arange(count, device=self.device))

    def integers(self, high: int, count: int) -> Tensor:
        """`count` draws from 0 to high - 1, with replacement."""
        return (self.uniform(count) * high).long()

    def permutation(self, count: int) -> Tensor:
        return backend(self.device).argsort(self.uniform(count))

    def choice(self, distribution: Distribution, count: int) -> Tensor:
        """`count` independent draws."""
        cumulative = distribution.cumulative.detach().to(self.device)
        return backend(self.device).searchsorted(cumulative, self.uniform(count))

    def subset(self, weights: Tensor, count: int) -> Tensor:
        """Up to `count` positions, drawn one by one in proportion to the weights that are left."""
        arrival = -torch.log1p(-self.uniform(len(weights))) / weights
        return arrival.topk(min(count, int(weights.count_nonzero())), largest=False).indices

    def minibatches(self, items: Tensor, size: int) -> tuple[Tensor, ...]:
        """`items` shuffled and split into batches of `size`. The last may be smaller."""
        return items[self.permutation(len(items))].split(size)

    def unions(self, groups: Sequence[Tensor], size: int) -> Iterator[Tensor]:
        """`groups` shuffled and joined, at most `size` at a time and as evenly as can be."""
        for chosen in self.permutation(len(groups)).cpu().tensor_split(-(-len(groups) // size)):
            yield torch.cat([groups[index] for index in chosen.tolist()])

    def numpy(self) -> np.random.Generator:
        """A NumPy generator seeded from this stream."""
        return np.random.default_rng(self.key())
