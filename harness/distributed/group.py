"""The collective operations of a run's ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

import torch
from torch import Tensor, distributed

from harness.distributed.rendezvous import RankLostError, Rendezvous


class RankGroup:
    """All ranks must call its methods in the same order."""

    def __init__(self, rendezvous: Rendezvous, store: distributed.Store, device_type: str) -> None:
        self.rank, self.size = rendezvous.rank, rendezvous.world_size
        self._timeout_s = rendezvous.timeout_s
        rendezvous.wait_for_ranks(store, monotonic())
        with self._translate_errors():
            distributed.init_process_group(
                "gloo" if device_type == "cpu" else "cpu:gloo,cuda:nccl",
                store=store,
                rank=self.rank,
                world_size=self.size,
                timeout=timedelta(seconds=self._timeout_s),
            )

    def exchange(self, messages: Sequence[Tensor]) -> list[Tensor]:
        """Send `messages[r]` to rank r, and return what each rank sent to this one.

        The messages are on the host, have one dtype, and differ only in their first dimension.
        """
        sent, sent_lengths = torch.cat(list(messages)), list(map(len, messages))
        lengths = self._transpose(torch.tensor(sent_lengths)).tolist()
        received = sent.new_empty(sum(lengths), *sent.shape[1:])
        with self._translate_errors():
            distributed.all_to_all_single(received, sent, lengths, sent_lengths)
        return list(received.split(lengths))

    def concatenate(self, rows: Tensor) -> Tensor:
        """Return every rank's `rows`, in rank order."""
        return torch.cat(self.exchange([rows] * self.size))

    def gather_values(self, *values: float) -> Tensor:
        """Return a float64 matrix with each rank's `values` as a row."""
        return self._transpose(torch.tensor([values] * self.size, dtype=torch.float64))

    def sum_in_place(self, tensor: Tensor) -> Tensor:
        with self._translate_errors():
            distributed.all_reduce(tensor)
        return tensor

    def compute_on_first_rank(self, compute: Callable[[], Tensor], buffer: Tensor) -> Tensor:
        """Return on every rank what rank 0 computes, which has the layout of `buffer`."""
        result = compute() if self.rank == 0 else buffer
        with self._translate_errors():
            distributed.broadcast(result, 0)
        return result

    def _transpose(self, rows: Tensor) -> Tensor:
        """Send row r to rank r."""
        received = torch.empty_like(rows)
        with self._translate_errors():
            distributed.all_to_all_single(received, rows)
        return received

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        start_time = monotonic()
        try:
            yield
        except RuntimeError as error:
            if monotonic() - start_time >= self._timeout_s:
                message = f"another rank did not answer within {self._timeout_s:g} s"
            else:
                message = f"the connection to another rank failed: {str(error).splitlines()[0]}"
            raise RankLostError(message) from error
