"""GraphSAINT (Zeng et al. 2020, arXiv:1907.04931): sampled subgraphs, reweighted.

With p_v and p_uv the probabilities that a node and an edge are in a subgraph, P_vu is scaled
by p_v / p_uv, and a node's loss by 1 / p_v. If one of b independent draws contains v with
probability a_v, and both u and v with a_uv, then by inclusion and exclusion

    p_v = 1 - (1 - a_v)^b
    p_uv = 1 - (1 - a_u)^b - (1 - a_v)^b + (1 - a_u - a_v + a_uv)^b
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from typing import Literal

import torch
from torch import Tensor

from harness import (
    Batch,
    Block,
    Claim,
    Distribution,
    Graph,
    Method,
    Operator,
    Rng,
    random_walks,
    register,
    setting,
)


@register("graphsaint")
@dataclass
class GraphSAINT(Method):
    """Each batch is the subgraph induced by random nodes, edges or walks."""

    sampler: Literal["node", "edge", "walk"] = setting("walk", "What is drawn")
    budget: int | None = setting(None, "Nodes, edges or walks drawn a subgraph", low=1, spread=4)
    walk_length: int = setting(2, "Steps a walk", low=1, search=(1, 3, 4))
    normalisation: Literal["counted", "exact", "none"] = setting(
        "counted",
        "Probabilities counted as in the paper, in closed form (not for walks), or ignored",
    )
    coverage: int = setting(50, "Times that the counted subgraphs cover the graph", low=1)

    size_setting = "budget"
    audit_settings = (
        {"sampler": "node", "normalisation": "exact"},
        {"sampler": "edge", "normalisation": "exact"},
    )

    @property
    def claim(self) -> Claim:
        return "unbiased" if self.normalisation == "exact" else "biased"

    def check(self) -> None:
        if self.normalisation == "exact" and self.sampler == "walk":
            raise ValueError("normalisation=exact needs sampler=node or sampler=edge")

    def prepare(self, graph: Graph) -> None:
        per_draw = {"node": 1, "edge": 2, "walk": self.walk_length + 1}[self.sampler]
        self.budget = self.budget or ceil(min(graph.num_nodes / 2, 10_000) / per_draw)
        self.steps = ceil(graph.num_nodes / (self.budget * per_draw))
        if self.sampler == "node":
            # A node that no row reads would otherwise never be drawn, and never be trained on.
            squares = self.exact.column_norms()
            self.q = Distribution(squares.where(squares > 0, 1.0))
        self.weights, self.node_probability = self.exact, None
        if self.normalisation != "none":
            whole = self.exact.rows()
            estimate = (
                self.count_inclusions
                if self.normalisation == "counted"
                else self.compute_inclusions
            )
            self.node_probability, entry_probability = estimate(whole)
            ratio = whole.per_entry(self.node_probability) / entry_probability
            self.weights = Operator.from_blocks([whole.with_values(whole.values * ratio)])

    def draw_nodes(self, rng: Rng) -> Tensor:
        assert self.budget
        if self.sampler == "node":
            return rng.choice(self.q, self.budget).unique()
        # One step from a uniform root draws edge uv in proportion to 1/d_u + 1/d_v.
        roots = rng.integers(self.graph.num_nodes, self.budget)
        length = self.walk_length if self.sampler == "walk" else 1
        return torch.cat([roots, random_walks(self.graph, roots, length, rng).flatten()]).unique()

    def count_inclusions(self, whole: Block) -> tuple[Tensor, Tensor]:
        rng, draws = self.rng("counts"), self.coverage * self.steps
        nodes = torch.zeros_like(self.graph.nodes, dtype=torch.int32)
        entries, one = nodes.new_zeros(len(whole.values)), nodes.new_ones(())
        for _ in range(draws):
            drawn = self.draw_nodes(rng)
            for counts, indices in (nodes, drawn), (entries, whole.entries_within(drawn)):
                counts.scatter_add_(0, indices, one.expand(len(indices)))
        # What was never seen counts as seen once.
        return nodes.clamp(min=1) / draws, entries.clamp(min=1) / draws

    def compute_inclusions(self, whole: Block) -> tuple[Tensor, Tensor]:
        rows, columns, n = whole.per_entry(whole.rows), whole.columns, self.graph.num_nodes
        if self.sampler == "node":
            a_v, a_uv = self.q.probabilities, torch.zeros_like(whole.values)
        else:
            per_edge = 1 / (n * self.graph.degrees.clamp(min=1).double())
            a_uv = (per_edge[rows] + per_edge[columns]).where(rows != columns, 0)
            a_v = torch.full_like(per_edge, 1 / n).index_add_(
                0, rows, per_edge[columns] * (rows != columns)
            )
        a_uv = a_uv.where(rows != columns, a_v[rows])
        assert self.budget
        missed = (1 - a_v).clamp(min=0) ** self.budget
        neither = (1 - a_v[rows] - a_v[columns] + a_uv).clamp(min=0) ** self.budget
        return 1 - missed, 1 - missed[rows] - missed[columns] + neither

    def batches(self, targets: Tensor, rng: Rng) -> Iterator[Batch]:
        for _ in range(self.steps):
            nodes = self.draw_nodes(rng)
            scored, block = self.labelled(nodes), self.weights.restrict(nodes, nodes)
            weights = (
                None
                if self.node_probability is None
                else 1 / (len(targets) * self.node_probability[scored])
            )
            yield Batch(scored, [block] * self.hops, weights)
