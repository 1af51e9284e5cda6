"""The loader of one rank, which fetches the rows that other ranks own."""

from dataclasses import replace

from torch import Tensor

from harness.data.feature_store import FeatureStore
from harness.distributed.ownership import Ownership
from harness.distributed.shares import Share, select_share
from harness.distributed.store import PartitionedStore
from harness.nn.model import Model
from harness.plugin.block import Batch
from harness.plugin.method import Method
from harness.training.loader import Loader
from harness.training.step import Step


class RankLoader(Loader):
    def __init__(
        self, method: Method, model: Model, features: FeatureStore, ownership: Ownership
    ) -> None:
        super().__init__(method, model, features)
        self._ownership = ownership

    def convert_batch(self, batch: Batch) -> Batch:
        """Return the batch validated, with its targets and loss weights as tensors."""
        targets, loss_weights, _ = self._validate_batch(batch)
        return replace(batch, targets=targets.clone(), loss_weights=loss_weights)

    def select_share(self, batch: Batch, may_be_empty: bool = True) -> Share:
        return select_share(batch, self._ownership, may_be_empty)

    def load_share(self, batch: Batch) -> Step:
        """Return the step that this rank would take in `batch`."""
        return self.load_step(self.select_share(self.convert_batch(batch)).batch)

    def prefetch_rows(self, step: Step) -> None:
        """Every rank must call it before each step, even one that has nothing to compute."""
        assert isinstance(self.features, PartitionedStore)
        has_inputs = self._last_inputs is not None and self._last_inputs.x is not None
        self.features.prefetch([] if has_inputs else list_feature_nodes(step))
        for index, access in sorted(step.histories.items()):
            store, nodes = self.histories[index], access.read_nodes
            assert isinstance(store, PartitionedStore)
            store.prefetch([term.indices for term in access.terms] if nodes is None else [nodes])

    def count_received_bytes(self) -> int:
        stores = self.features, *self.histories.values()
        return sum(store.received_bytes for store in stores if isinstance(store, PartitionedStore))

    def _select_refreshed_rows(self, rows: Tensor) -> Tensor:
        return rows[self._ownership.is_owned(rows)]


def list_feature_nodes(step: Step) -> list[Tensor]:
    """Return the nodes whose features the step reads, with repetitions."""
    hop = step.hops[0]
    if step.input_weights is None:
        return [hop.sources]
    return [step.input_weights.indices, *[hop.rows] * hop.rows_lead_sources]
