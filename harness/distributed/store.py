"""A feature store of which each rank holds only the rows of its own nodes, and a cache."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from harness.data.disk import should_use_disk
from harness.data.feature_store import FeatureStore
from harness.data.graph import locate_ids
from harness.distributed.ownership import Ownership
from harness.kernels import Csr, Rows, compute_indptr
from harness.plugin.operator import stack_rows

_ABSENT = -1


class PartitionedStore(FeatureStore):
    """`prefetch` and `write` are collective. Reads see only the rows of the last `prefetch`."""

    def __init__(self, source: FeatureStore, ownership: Ownership, cached_nodes: Tensor) -> None:
        """Copy the rows of this rank's nodes and of `cached_nodes` from `source`."""
        self.num_rows, self.width = source.num_rows, source.width
        self.is_sparse, self.transfer = source.is_sparse, source.transfer
        self._ownership, self._group = ownership, ownership.group
        resident_nodes = torch.cat([ownership.nodes, cached_nodes])
        self._resident = source.select_rows(resident_nodes)
        self._resident_indices = torch.full([self.num_rows], _ABSENT, dtype=torch.int32)
        self._resident_indices[resident_nodes] = torch.arange(len(resident_nodes)).int()
        self._prefetched_indices = torch.empty(self.num_rows, dtype=torch.int32)
        self.resident_fraction = len(resident_nodes) / self.num_rows
        self.is_on_disk = not self.is_sparse and should_use_disk(
            4 * len(resident_nodes) * self.width
        )
        # The bytes of the rows that this rank has received from others.
        self.received_bytes = 0

    def prefetch(self, ids: Sequence[Tensor]) -> None:
        """Bring the rows of all `ids` to this rank. Each remote row is sent once."""
        listed = torch.cat([torch.empty(0, dtype=torch.int32), *(part.int() for part in ids)])
        nodes, _ = locate_ids(listed, listed[:0].long(), self.num_rows)
        is_resident = self._resident_indices[nodes] != _ABSENT
        resident, remote = nodes[is_resident], nodes[~is_resident]
        requested = [remote[indices] for indices in self._ownership.group_by_owner(remote)]
        requests = self._group.exchange(requested)
        responses = self._group.exchange([_serialize(self._read_resident(x)) for x in requests])
        self.received_bytes += sum(response.nbytes for response in responses)
        parts = [self._read_resident(resident)]
        parts += map(self._deserialize, responses, map(len, requested))
        rows = stack_rows(parts) if self.is_sparse else torch.cat(parts)  # type: ignore[arg-type]
        self._prefetched = FeatureStore(rows, self.transfer)
        self._prefetched_indices[torch.cat([resident, *requested])] = torch.arange(len(nodes)).int()

    def read(self, ids: Tensor) -> Rows:
        return self._prefetched.read(self._prefetched_indices[ids].long())

    def aggregate(self, weights: Csr) -> Tensor:
        indices, column_count = self._prefetched_indices[weights.indices], self._prefetched.num_rows
        local = replace(weights, indices=indices, num_columns=column_count)
        return self._prefetched.aggregate(local)

    def write(self, ids: Tensor | slice, rows: Tensor) -> None:
        """Each row goes to its owner, unless the owner has computed that row itself."""
        assert isinstance(ids, Tensor)
        rows, group = rows.detach().cpu(), self._group
        indices_by_rank = self._ownership.group_by_owner(ids)
        own_indices, indices_by_rank[group.rank] = indices_by_rank[group.rank], ids[:0]
        self._write_resident(ids[own_indices], rows[own_indices])
        offered = group.exchange([ids[indices] for indices in indices_by_rank])
        is_written = torch.zeros(len(self._ownership.nodes), dtype=torch.bool)
        is_written[self._resident_indices[ids[own_indices]]] = True
        accepted = []
        for nodes in offered:
            accepted.append(~is_written[self._resident_indices[nodes]])
            is_written[self._resident_indices[nodes]] = True
        replies = zip(indices_by_rank, group.exchange(accepted), strict=True)
        received = torch.cat(group.exchange([rows[indices[mask]] for indices, mask in replies]))
        self.received_bytes += received.nbytes
        self._write_resident(torch.cat(offered)[torch.cat(accepted)], received)

    def _read_resident(self, nodes: Tensor) -> Rows:
        return self._resident.read(self._resident_indices[nodes].long())

    def _write_resident(self, nodes: Tensor, rows: Tensor) -> None:
        self._resident.write(self._resident_indices[nodes].long(), rows)

    def _deserialize(self, message: Tensor, row_count: int) -> Rows:
        if not self.is_sparse:
            return message.view(torch.float32).view(row_count, self.width)
        entry_count = (len(message) - row_count) // 2
        lengths, indices, values = message.split([row_count, entry_count, entry_count])
        return Csr(compute_indptr(lengths.long()), indices, values.view(torch.float32), self.width)


def _serialize(rows: Rows) -> Tensor:
    """Return one int32 vector."""
    if isinstance(rows, Csr):
        return torch.cat([rows.indptr.diff().int(), rows.indices, rows.values.view(torch.int32)])
    return rows.flatten().view(torch.int32)
