"""GraphSAGE's aggregators, as one layer."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from harness import Hop, Layer, Linear, affine

Aggregator = Literal["mean", "sum", "max", "gcn", "pool", "lstm"]


class GraphSAGELayer(Layer):
    """h W_self and AGG(neighbours) W, added or side by side. `gcn` has no own term.

    Their sum is the paper's W [h ‖ AGG]. Side by side, each half as wide, is its released code's.
    """

    def __init__(
        self,
        in_width: int,
        out_width: int,
        aggregator: Aggregator,
        message_width: int,
        concat: bool = False,
        normalise: bool = False,
    ) -> None:
        super().__init__(in_width, out_width)
        self.name = f"sage-{aggregator}"
        self.aggregator, self.normalise = aggregator, normalise
        self.reads_self = aggregator != "gcn"
        self.takes_sparse = aggregator != "max"
        self.concat = concat and self.reads_self
        own_width = out_width // 2 if self.concat else out_width
        summary_width = in_width
        if aggregator in ("pool", "lstm"):
            summary_width = message_width
            self.message = Linear(in_width, summary_width)
        if aggregator == "lstm":
            self.lstm = nn.LSTM(summary_width, summary_width)
        self.neighbours = Linear(summary_width, out_width - own_width * self.concat)
        if self.reads_self:
            self.own = Linear(in_width, own_width, bias=False)

    def forward(self, h: Any, hop: Hop) -> Tensor:
        z = self.aggregate_neighbours(h, hop)
        if self.reads_self:
            own = self.own(hop.own(h))
            z = torch.cat([own, z], dim=1) if self.concat else z + own
        return nn.functional.normalize(z.relu()) if self.normalise else z

    def aggregate_neighbours(self, h: Any, hop: Hop) -> Tensor:
        if self.aggregator == "max":
            return self.neighbours(hop.maximum(h))
        if self.aggregator == "pool":
            return self.neighbours(hop.maximum(self.message(h)).relu())
        if self.aggregator == "lstm":
            return self.neighbours(self.run_lstm(self.message(h), hop))
        return hop.aggregate(h, self.neighbours.weight, self.neighbours.bias)

    def run_lstm(self, messages: Tensor, hop: Hop) -> Tensor:
        """Return the LSTM's state after each row's neighbours, shuffled in training."""
        rows, sources, _ = hop.entries()
        state = messages.new_zeros(len(hop.rows), messages.shape[1])
        if len(rows) == 0:
            return state
        # In evaluation they are sorted by value, so that the order of node ids does not matter.
        sort_keys = hop.rng.uniform(len(rows)) if hop.rng else messages.sum(1)[sources]
        order = sort_keys.argsort(stable=True)
        sources = sources[order[rows[order].argsort(stable=True)]]
        lengths = hop.lengths
        step = torch.arange(len(rows), device=rows.device) - (lengths.cumsum(0) - lengths)[rows]
        # A packed sequence runs step by step, and within a step from the longest row down.
        longest_first = lengths.argsort(descending=True, stable=True)
        order = (step * len(lengths) + longest_first.argsort()[rows]).argsort()
        packed = PackedSequence(messages.index_select(0, sources[order]), step.bincount().cpu())
        last = self.run_lstm_cells(packed) if self.training else self.lstm(packed)[1][0][0]
        return state.index_copy(0, longest_first[: len(last)], last)

    def run_lstm_cells(self, packed: PackedSequence) -> Tensor:
        """Like self.lstm, whose backward pass would fill a gradient of all inputs at each step."""
        steps, finished = packed.data.split(packed.batch_sizes.tolist()), []
        w, u, b, recurrent_b = self.lstm.all_weights[0]
        gates = list(zip(w.chunk(4), u.chunk(4), (b + recurrent_b).chunk(4), strict=True))
        h = c = torch.zeros_like(steps[0])
        for x in steps:
            finished.append(h[len(x) :])
            h, c = h[: len(x)], c[: len(x)]
            i, f, g, o = (affine(h, u.T, affine(x, w.T, b)) for w, u, b in gates)
            c = torch.addcmul(f.sigmoid_() * c, i.sigmoid_(), g.tanh_())
            h = o.sigmoid_() * c.tanh()
        return torch.cat([h, *reversed(finished)])


class Classifier(Layer):
    """The released code's last layer: its output, scaled to unit length, feeds a linear one."""

    def __init__(self, embed: GraphSAGELayer, classes: int) -> None:
        super().__init__(embed.in_width, classes)
        self.embed, self.linear = embed, Linear(embed.out_width, classes)
        self.name, self.reads_self = embed.name, embed.reads_self

    def forward(self, h: Any, hop: Hop) -> Tensor:
        return self.linear(nn.functional.normalize(self.embed(h, hop)))
