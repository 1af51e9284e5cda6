"""From a method's batches in global ids to the hops that the layers compute."""

from dataclasses import replace
from operator import is_

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from harness.data.deferred_checks import check_tensor
from harness.data.device_transfer import Transfer
from harness.data.feature_store import FeatureStore
from harness.data.graph import are_ids_equal, locate_ids, validate_ids
from harness.errors import PluginError
from harness.kernels import Aggregation, Csr, Rows, backend
from harness.nn.binding import get_binding
from harness.nn.layers import AggregatedRows
from harness.nn.model import Model, ModelInputs
from harness.plugin.block import REST, Batch, Block, SubgraphBlock, validate_block
from harness.plugin.copies import localise_copies
from harness.plugin.hop import BlockSize, Hop, LearnedAggregation
from harness.plugin.method import Method, get_hook
from harness.training.step import HistoryAccess, Step

# If a subgraph's targets have this many entries per subgraph node, nearly every node is a source.
# Pruning the few others then costs more than it saves: 4 to 14% of a Cluster-GCN step.
_MIN_ENTRIES_PER_UNPRUNED_NODE = 8


class Loader:
    """Builds a step from each batch, and fetches its inputs from the feature stores."""

    def __init__(
        self, method: Method, model: Model, features: FeatureStore, is_training: bool = True
    ) -> None:
        """With `is_training`, a batch's targets must be training nodes."""
        self.method, self.model, self.features = method, model, features
        self._is_training = is_training
        # A penalty reads a layer's input, which aggregating in the store never gathers.
        self._gathers_inputs = get_hook(method, "compute_penalty") is not None
        # By layer index. Empty until a block has a stale part.
        self.histories: dict[int, FeatureStore] = {}
        self.clear_cache()

    def clear_cache(self) -> None:
        """Drop what is kept in case the next batch repeats the last, as a full batch does."""
        self.is_repeated = False
        self._last_step: Step | None = None
        self._last_blocks: list[Block] = []
        self._last_inputs: ModelInputs | None = None

    def load_step(self, batch: Batch) -> Step:
        targets, loss_weights, blocks = self._validate_batch(batch)
        last = self._last_step
        if (
            last is not None
            and last.batch is batch
            and loss_weights is None
            and all(map(is_, blocks, self._last_blocks))
            and not any(block.may_be_modified for block in blocks)
            and are_ids_equal(targets, last.targets)
        ):
            self.is_repeated = True
            return last
        del last
        self.clear_cache()  # Free the last step before the next is built.
        step = self._build_step(batch, targets.clone(), loss_weights, blocks)
        self._last_step, self._last_blocks = step, blocks
        return step

    def fetch_inputs(self, step: Step) -> ModelInputs:
        transfer, is_last = self.features.transfer, step is self._last_step
        transfer.begin_step()
        cached = self._last_inputs if is_last else None
        hops = cached.hops if cached else [send_hop(hop, transfer) for hop in step.hops]
        x = cached.x if cached and cached.x is not None else self._read_features(step)
        if is_last:
            # Gathered dense rows are large, and a plugin's layer may modify them.
            self._last_inputs = ModelInputs(None if isinstance(x, Tensor) else x, hops, {})  # type: ignore[arg-type]
        history = {i: self._read_history(i, access) for i, access in step.histories.items()}
        return ModelInputs(x, hops, history)

    def write_history(self, step: Step, activations: dict[int, Tensor]) -> None:
        for index, access in step.histories.items():
            nodes = access.written_nodes
            self.histories[index].write(nodes, activations[index][: len(nodes)])

    def _read_features(self, step: Step) -> Rows | AggregatedRows:
        hop = step.hops[0]
        if step.input_weights is None:
            return self.features.read(hop.sources)
        own = self.features.read(hop.rows) if hop.rows_lead_sources else None
        return AggregatedRows(self.features.aggregate(step.input_weights), own)

    def _read_history(self, index: int, access: HistoryAccess) -> Tensor:
        store = self.histories[index]
        if access.read_nodes is not None:
            return store.read(access.read_nodes)  # type: ignore[return-value]
        total = store.aggregate(access.terms[0])
        for term in access.terms[1:]:
            total += store.aggregate(term)
        return total

    def _build_step(
        self, batch: Batch, targets: Tensor, loss_weights: Tensor | None, blocks: list[Block]
    ) -> Step:
        """Work from the targets toward the input, and keep only the rows that are needed."""
        rows, blocks, copied_nodes = localise_copies(targets, blocks)
        num_optional, remaining = 0, list(blocks)
        hops: list[Hop] = []
        input_weights, histories = None, {}
        # A block that serves every layer reads only its own rows.
        is_subgraph = len(blocks) > 1 and all(block is blocks[0] for block in blocks)
        max_sources = len(blocks[0].rows) if is_subgraph else self.features.num_rows
        may_use_store = copied_nodes is None and not self._gathers_inputs
        for index, layer in reversed(list(enumerate(self.model.layers))):
            if not layer.aggregates:
                hops.append(Hop(rows, rows))
                continue
            block, rows_first = remaining.pop(0), layer.reads_self is not False
            if is_subgraph and (hop := self._build_unpruned_hop(index, block, rows, may_use_store)):
                hops.append(hop)
                rows = hop.sources
                continue
            block = block.select_rows(rows, num_optional)
            learned_values = self._get_learned_values(block)
            if index == 0 and learned_values is None:
                block = self._fold_stale_part(block)
                nnz = block.weights.num_entries
                if may_use_store and self._can_aggregate_in_store(len(rows), nnz, max_sources):
                    input_weights = block.weights
                    hops.append(Hop(rows, rows, rows_lead_sources=rows_first))
                    break
            sources, weights = block.relabel(rows_first)
            if block.stale is not None and remaining and remaining[0].rows is not sources:
                # Nothing is pruned below a history: each row computed there refreshes it.
                refreshed = self._select_refreshed_rows(remaining[0].rows)
                sources, _ = locate_ids(refreshed, sources, block.num_nodes)
                weights = replace(weights, num_columns=len(sources))
            aggregation = _create_aggregation(weights, learned_values)
            hop = Hop(rows, sources, aggregation, rows_lead_sources=rows_first)
            if block.stale is not None:
                hop, histories[index] = self._attach_history(index, hop, block)
            hops.append(hop)
            rows, num_optional = sources, len(rows) if layer.reads_self is None else 0
        if copied_nodes is not None:
            hops = [
                replace(x, rows=copied_nodes[x.rows], sources=copied_nodes[x.sources]) for x in hops
            ]
        return Step(batch, targets, loss_weights, hops[::-1], input_weights, histories)

    def _get_learned_values(self, block: Block) -> Tensor | None:
        """A method may also train parameters by itself, and those get no gradient from the loss."""
        values = block.learned_values
        if values is None or not _depends_on(values, set(self.model.parameters())):
            return None
        if block.stale is not None:
            raise PluginError("a block whose weights are learned cannot have a stale part")
        return values

    def _select_refreshed_rows(self, rows: Tensor) -> Tensor:
        """Return those of a block's `rows` whose history this process refreshes."""
        return rows

    def _build_unpruned_hop(
        self, index: int, block: Block, rows: Tensor, may_use_store: bool
    ) -> Hop | None:
        """Return a hop over a whole subgraph in its local indices, if that is the faster way."""
        if not (isinstance(block, SubgraphBlock) and self.model.ignores_extra_rows):
            return None
        num_rows, num_sources, is_whole = rows.shape[0], block.rows.shape[0], rows is block.rows
        nnz = block.local.num_entries * num_rows // max(num_sources, 1)
        is_sparse = nnz < _MIN_ENTRIES_PER_UNPRUNED_NODE * num_sources
        if not is_whole and (self.model.layers[index].reads_self or is_sparse):
            return None
        if (
            index == 0
            and may_use_store
            and self._can_aggregate_in_store(num_rows, nnz, num_sources)
        ):
            return None
        take = backend(rows.device).take_rows
        weights = block.local if is_whole else take(block.local, block.find_rows(rows))
        return Hop(rows, block.rows, Aggregation(weights), rows_lead_sources=is_whole)

    def _can_aggregate_in_store(self, num_rows: int, nnz: int, max_sources: int) -> bool:
        """Return whether the first layer should aggregate the features without gathering them."""
        model, layer = self.model, self.model.layers[0]
        has_input_dropout = model.dropout_rates[0] > 0 and not layer.places_dropout
        size = BlockSize(num_rows, nnz, min(num_rows + nnz, max_sources))
        return (
            model.is_fused[0]
            and not (self.features.is_sparse or has_input_dropout)
            and not size.should_project_first(layer.in_width, layer.out_width)
        )

    def _fold_stale_part(self, block: Block) -> Block:
        """The input features never change, so they are their own history."""
        if isinstance(block.stale, Csr):
            return Block(block.rows, block.weights.plus(block.stale))
        return block if block.stale is None else self.method.exact.rows(block.rows)

    def _attach_history(self, index: int, hop: Hop, block: Block) -> tuple[Hop, HistoryAccess]:
        """With W the block's weights and P the operator, REST means W h + (P - W) history."""
        assert hop.block is not None
        fresh, num_fresh, kernels = hop.block.matrix, len(hop.sources), backend(hop.rows.device)
        if isinstance(block.stale, Csr):
            terms = [block.stale]
        else:
            negated = block.weights.with_values(-block.weights.values)
            terms = [self.method.exact.rows(hop.rows).weights, negated]
        if self.model.is_fused[index]:
            return hop, HistoryAccess(hop.sources, terms)
        traits = self.model.traits[index]
        if block.stale is REST and (traits.lists_entries or not traits.is_linear):
            # No control variate: the layer gets the operator's whole rows, and history
            # substitutes for each source that is not fresh.
            sources, weights = kernels.relabel_columns(terms[0], hop.sources)
        else:
            stale = terms[0] if len(terms) == 1 else terms[0].plus(terms[1])
            stale_nodes, stale = kernels.relabel_columns(stale, hop.rows[:0])
            sources = torch.cat([hop.sources, stale_nodes])
            shifted = replace(stale, indices=stale.indices + num_fresh)
            weights = replace(fresh.plus(shifted), num_columns=len(sources))
        sampled = Aggregation(replace(fresh, num_columns=len(sources)))
        extended = replace(hop, sources=sources, block=Aggregation(weights), sampled_block=sampled)
        return extended, HistoryAccess(hop.sources, read_nodes=sources[num_fresh:])

    def _validate_batch(self, batch: object) -> tuple[Tensor, Tensor | None, list[Block]]:
        method, graph = self.method, self.method.graph
        if not isinstance(batch, Batch):
            raise PluginError(f"batches() must yield Batch objects, not {type(batch).__name__}")
        if isinstance(batch.blocks, Block) or len(batch.blocks) != method.hops:
            raise PluginError(f"a batch needs a list of {method.hops} blocks (self.hops)")
        targets = validate_ids(batch.targets, graph.num_nodes, graph.device)
        if self._is_training:
            is_train = get_binding(method).train_mask[targets]
            check_tensor(
                is_train.all(),
                lambda: (
                    f"a batch's targets must be training nodes, and {int(targets[~is_train][0])} "
                    "is not; self.labelled(nodes) selects them"
                ),
            )
        weights = batch.loss_weights
        if weights is not None:
            weights = torch.as_tensor(weights, dtype=torch.float32, device=graph.device)
            if weights.shape != targets.shape:
                raise PluginError("a batch needs one loss weight for each target")
        return targets, weights, [validate_block(block, graph) for block in batch.blocks]


def _create_aggregation(weights: Csr, learned_values: Tensor | None) -> Aggregation:
    if learned_values is None:
        return Aggregation(weights)
    return LearnedAggregation(weights, learned_values.to(weights.device))


def _depends_on(tensor: Tensor, parameters: set[Tensor]) -> bool:
    """Return whether the autograd history of `tensor` reaches one of `parameters`."""
    pending, visited = [get_gradient_edge(tensor).node], set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            if getattr(node, "variable", None) in parameters:
                return True
            visited.add(node)
            pending += [following for following, _ in node.next_functions]  # type: ignore[misc]
    return False


def send_hop(hop: Hop, transfer: Transfer) -> Hop:
    """Return the hop on the model's device."""
    rows = transfer.send(hop.rows)
    if rows is hop.rows:
        return hop
    block, sampled_block = (
        x and _create_aggregation(transfer.send(x.matrix), getattr(x, "learned_values", None))
        for x in (hop.block, hop.sampled_block)
    )
    sources = rows if hop.sources is hop.rows else transfer.send(hop.sources)
    return replace(hop, rows=rows, sources=sources, block=block, sampled_block=sampled_block)
