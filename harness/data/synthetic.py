"""Seeded graphs with heavy-tailed degrees, communities, and labels for which edges matter.

A degree-corrected block model on two levels: each class is made of several communities.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from harness.data.cleaning import deduplicate_in_place, encode_pairs, expand_indptr
from harness.data.dataset import Dataset
from harness.data.disk import allocate_array, split_range
from harness.data.progress import print_progress
from harness.errors import UsageError

TAIL_INDEX = 2.0  # Of the Pareto law that expected degrees follow.
CHUNK_SIZE = 2**22
MIN_SCALED_NODES, MIN_NODES_PER_DEGREE = 1_000, 20


@dataclass(frozen=True)
class Synthetic:
    """
    Attributes:
        edges: Distinct undirected pairs; the result is within 1% of it.
        train, valid: Sizes of the public split.
        test: Its size, which leaves the other nodes unlabelled. By default they are all tested.
        dtype: Of the features.
        community: The mean number of nodes in a community.
        local, same_class: The fractions of edges inside a community, and elsewhere in a class.
        signal: The length of a class's mean feature row, against noise of variance 1 a column.
        strays: The fraction of nodes whose class is drawn apart from their community's.
    """

    description: str
    nodes: int
    edges: int
    features: int
    classes: int
    train: int
    valid: int
    community: int
    signal: float
    local: float = 0.6
    same_class: float = 0.12
    strays: float = 0.1
    inductive: bool = False
    seed: int = 0
    test: int | None = None
    dtype: str = "float32"

    def scale(self, fraction: float) -> "Synthetic":
        """Return a graph of the same degrees with this fraction of the nodes, edges and split."""
        names = ("nodes", "edges", "train", "valid", *(["test"] if self.test else []))
        sizes: dict[str, Any] = {name: math.ceil(fraction * getattr(self, name)) for name in names}
        return replace(self, **sizes)

    def generate(self, name: str) -> Dataset:
        if self.edges > 10**6:
            print_progress(f"Generating {name}, once")
        rng = np.random.default_rng(self.seed)
        # Until ids are shuffled, each community and each class is a run of consecutive nodes.
        class_priors = 1 / (np.arange(self.classes) + 4)
        class_priors /= class_priors.sum()
        block = np.repeat(np.arange(self.classes), rng.multinomial(self.nodes, class_priors))
        starts = np.diff(block, prepend=0) > 0
        community = np.cumsum(starts | (rng.random(self.nodes) < 1 / self.community))
        new_id = rng.permutation(self.nodes).astype(np.int32)
        edge_index = self._sample_edges(rng, block, community, new_id)

        labels = np.empty_like(block)
        labels[new_id] = block
        noisy_nodes = np.flatnonzero(rng.random(self.nodes) < self.strays)
        labels[noisy_nodes] = rng.choice(self.classes, len(noisy_nodes), p=class_priors)
        parts = np.split(rng.permutation(self.nodes), [self.train, self.train + self.valid])
        x = self._sample_features(rng, labels)
        if self.test is not None:
            labels[parts[2][self.test :]] = -1
        return Dataset.from_arrays(
            name,
            x=x,
            y=labels,
            class_names=list(map(str, np.unique(labels[labels >= 0]))),
            edge_index=edge_index,
            train=parts[0],
            valid=parts[1],
            test=parts[2][: self.test],
            inductive=self.inductive,
            synthetic=True,
            is_published=True,
        )

    def _sample_edges(
        self, rng: np.random.Generator, block: np.ndarray, community: np.ndarray, new_id: np.ndarray
    ) -> np.ndarray:
        weight = np.minimum(rng.pareto(TAIL_INDEX, self.nodes) + 0.25, self.nodes**0.4)
        # A node holds stubs in proportion to its weight, so a uniform stub is a weighted node.
        counts = np.ceil(weight * 8).astype(np.int64)
        stubs = np.repeat(new_id, counts)
        offsets = np.concatenate([[0], counts.cumsum()])
        scopes = [
            (community, self.local),
            (block, self.same_class),
            (np.zeros_like(block), 1 - self.local - self.same_class),
        ]
        keys, count = allocate_array((self.edges,), np.int64), 0
        while (num_missing := self.edges - count) > self.edges // 100:  # after deduplication
            for group, fraction in scopes:
                first = offsets[np.searchsorted(group, group, side="left")]
                width = offsets[np.searchsorted(group, group, side="right")] - first
                draws = rng.multinomial(int(fraction * num_missing), counts / len(stubs))
                sources = expand_indptr(np.concatenate([[0], draws.cumsum()]))
                for source in np.split(sources, range(CHUNK_SIZE, len(sources), CHUNK_SIZE)):
                    a, b = new_id[source], stubs[first[source] + rng.integers(width[source])]
                    drawn = encode_pairs(np.minimum(a, b), np.maximum(a, b))[a != b]
                    keys[count : count + len(drawn)] = drawn
                    count += len(drawn)
            count = len(deduplicate_in_place(keys[:count]))
        return keys[:count].view(np.int32).reshape(-1, 2).T

    def _sample_features(self, rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
        means = rng.standard_normal((self.classes, self.features), dtype=np.float32)
        means *= self.signal / np.linalg.norm(means, axis=1, keepdims=True)
        x = allocate_array((self.nodes, self.features), self.dtype)
        for rows in split_range(*x.shape):
            x[rows] = rng.standard_normal(x[rows].shape, dtype=np.float32) + means[labels[rows]]
        return x


def parse_fraction(name: str, text: str) -> float:
    """Return the fraction in `name@text`, which asks for a smaller synthetic graph."""
    if name not in SYNTHETIC:
        raise UsageError(f"{name}@{text}: only a synthetic graph takes a fraction of its size")
    # With fewer nodes, the communities could not hold the edges.
    recipe = SYNTHETIC[name]
    min_nodes = max(MIN_SCALED_NODES, MIN_NODES_PER_DEGREE * 2 * recipe.edges // recipe.nodes)
    with suppress(ValueError):
        if min_nodes / recipe.nodes <= float(text) <= 1:
            return float(text)
    raise UsageError(
        f"{name}@{text}: expected a fraction of at most 1 that leaves {min_nodes:,} of its "
        f"{recipe.nodes:,} nodes or more, such as {name}@0.5"
    )


SYNTHETIC = {
    "demo": Synthetic(
        "synthetic, needs no download; 3,000 nodes, 6 classes",
        nodes=3_000,
        edges=18_000,
        features=32,
        classes=6,
        train=1_000,
        valid=500,
        community=100,
        signal=1.3,
    ),
    "synthetic-arxiv": Synthetic(
        "synthetic, the size of ogbn-arxiv; 169,343 nodes, 40 classes",
        nodes=169_343,
        edges=1_157_799,
        features=128,
        classes=40,
        train=90_941,
        valid=29_799,
        community=200,
        signal=2.0,
    ),
    "synthetic-reddit": Synthetic(
        "synthetic, the size of reddit; 232,965 nodes, 41 classes",
        nodes=232_965,
        edges=57_307_946,
        features=602,
        classes=41,
        train=153_431,
        valid=23_831,
        community=4_000,
        signal=2.2,
        local=0.7,
        strays=0.05,
        inductive=True,
    ),
    "synthetic-products": Synthetic(
        "synthetic, the size of ogbn-products; 2,449,029 nodes, 47 classes",
        nodes=2_449_029,
        edges=61_859_140,
        features=100,
        classes=47,
        train=196_615,
        valid=39_323,
        community=500,
        signal=2.0,
        local=0.75,
    ),
    "synthetic-papers": Synthetic(
        "synthetic, the size of ogbn-papers100M; 111,059,956 nodes, 172 classes",
        nodes=111_059_956,
        edges=1_615_685_872,
        features=128,
        classes=172,
        train=1_207_179,
        valid=125_265,
        test=214_338,
        community=500,
        signal=2.5,
        dtype="float16",
    ),
}
