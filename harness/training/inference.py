"""Exact inference, layer by layer and in chunks, over only the nodes that the targets need."""

from collections.abc import Iterable

import torch
from torch import Tensor

from harness.data.disk import is_disk_enabled
from harness.data.feature_store import FeatureStore
from harness.kernels import backend
from harness.nn.model import Model
from harness.plugin.operator import Operator
from harness.training.cost import estimate_forward_cost
from harness.training.inference_stage import Stage, index_nodes


class ExactInference:
    """Computes outputs for the distinct `targets` under the model's current weights."""

    def __init__(
        self,
        model: Model,
        operator: Operator,
        features: FeatureStore,
        targets: Tensor,
        caches_input: bool = False,
    ) -> None:
        self.model, self.operator, self.features = model, operator, features
        self.stages: list[Stage] = []
        rows = targets
        for index in reversed(range(len(model.layers))):
            stage = Stage(model, index, operator, features, rows, caches_input)
            self.stages.insert(0, stage)
            if index and (rows := stage.sources) is None:  # type: ignore[assignment]
                rows = torch.arange(features.num_rows, device=targets.device)

    def estimate_cost(self) -> int:
        """Return the multiply-adds of one call, once the input is cached."""
        sizes = [x.size._replace(nnz=0) if x.caches_input else x.size for x in self.stages]
        return estimate_forward_cost(self.model, self.features, sizes)

    def compute_logits(self) -> Tensor:
        """Return the logits on the data's device."""
        logits, offset = self._run(len(self.stages))[-1].matrix, self.model.logit_offset
        assert isinstance(logits, Tensor)
        return logits if offset is None else logits + offset.to(logits.device)

    def compute_activations(self, layer_indices: list[int]) -> dict[int, FeatureStore]:
        """Return the inputs of these hidden layers. The targets must be all nodes, in order."""
        stores = self._run(max(layer_indices), layer_indices)
        return dict(zip(layer_indices, stores, strict=True))

    @torch.no_grad()
    def _run(self, depth: int, kept_indices: Iterable[int] = ()) -> list[FeatureStore]:
        """Run the first `depth` layers. Return the inputs of `kept_indices`, or else the logits."""
        stores, kept, initial = self._read_first_input(), [], None
        with self.model.evaluation_mode():
            for stage in self.stages[:depth]:
                if stage.is_large:  # Idle training buffers would add to this peak.
                    backend(stage.rows.device).release_buffers()
                chunks, index = stage.compute_chunks(stores, initial), stage.index
                if index + 1 == len(self.stages):
                    return self._stack(([chunk] for chunk in chunks), len(stage.rows))
                following = self.stages[index + 1]
                chunks = (self.model.activate_output(index, chunk) for chunk in chunks)
                if index + 1 in kept_indices:
                    stores = self._stack(([chunk] for chunk in chunks), len(stage.rows))
                    kept += stores
                    if following.projects_first and index + 1 < depth:
                        stores = self._project(following, stores[0], None)
                else:
                    # Projecting each chunk at once avoids storing the wider activations.
                    convert = following.project if following.projects_first else lambda h: [h]
                    stores = self._stack(map(convert, chunks), len(stage.rows))
                if index == 0 and following.layer.reads_initial:
                    initial = stores[0], index_nodes(stage.rows, self.operator).long()
        return kept

    def _read_first_input(self) -> list[FeatureStore]:
        stage = self.stages[0]
        if not stage.projects_first:
            return [self.features]
        return [*self._project(stage, self.features, stage.sources), self.features]

    def _project(self, stage: Stage, store: FeatureStore, ids: Tensor | None) -> list[FeatureStore]:
        num_rows, size = store.num_rows if ids is None else len(ids), stage.chunk_rows
        if ids is None:
            starts = range(0, num_rows, size)
            chunks = (store.read_range(start, min(start + size, num_rows)) for start in starts)
        else:
            chunks = (store.read(chunk_ids) for chunk_ids in ids.split(size))
        return self._stack(map(stage.project, chunks), num_rows)

    def _stack(self, chunks: Iterable[list[Tensor]], num_rows: int) -> list[FeatureStore]:
        """Concatenate the chunks' first matrices into one store, their second into another."""
        device, transfer = self.operator.device, self.features.transfer
        stores, start = list[FeatureStore](), 0
        for matrices in chunks:
            stop = start + len(matrices[0])
            if stop - start == num_rows and matrices[0].device == device and not is_disk_enabled():
                stores = [FeatureStore(x.contiguous(), transfer) for x in matrices]
                continue
            stores = stores or [
                FeatureStore.allocate(num_rows, x.shape[1], device, transfer) for x in matrices
            ]
            for store, matrix in zip(stores, matrices, strict=True):
                store.write(slice(start, stop), matrix)
            start = stop
        return stores
