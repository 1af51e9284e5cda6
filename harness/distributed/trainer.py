"""One rank's part in the training steps that a single process would take."""

import zlib
from collections.abc import Callable, Iterator
from copy import copy
from typing import Any

import torch
from torch import Tensor

from harness.data.graph import find_first_occurrences, locate_ids
from harness.distributed.batch_norm import SynchronisedBatchNorms
from harness.distributed.cache import choose_cached_nodes
from harness.distributed.group import RankGroup
from harness.distributed.inference import SharedInference
from harness.distributed.loader import RankLoader
from harness.distributed.ownership import Ownership
from harness.distributed.sampling import can_restrict_sampling, restrict_sampling
from harness.distributed.shares import Share
from harness.distributed.store import PartitionedStore
from harness.errors import PluginError
from harness.plugin.block import Batch
from harness.plugin.hop import Hop
from harness.plugin.method import Method
from harness.tasks.task import Task
from harness.training.defaults import ResolvedProtocol
from harness.training.step import Step, Work
from harness.training.trainer import Trainer

type Observation = tuple[Tensor, list[tuple[Tensor, Tensor]]]


class RankTrainer(Trainer):
    """`features` stays the whole matrix, on this machine's disk, which only evaluation reads."""

    loader: RankLoader

    def __init__(
        self, task: Task, method: Method, recipe: ResolvedProtocol, seed: int, group: RankGroup
    ) -> None:
        super().__init__(task, method, recipe, seed)
        assert recipe.rank_partitioner and recipe.cache_fraction is not None
        self.group = group
        self._ownership = ownership = Ownership(method.graph, group, recipe.rank_partitioner, seed)
        loader = RankLoader(method, self.model, self.features, ownership)
        self.samples_own_targets = can_restrict_sampling(self.task, loader, ownership)
        # A copy, so that training draws the same batches with and without a cache.
        sampler, fraction = self._create_sampler(copy(method)), recipe.cache_fraction
        cached_nodes = choose_cached_nodes(self.task, sampler, loader, ownership, fraction)
        self.local_features = PartitionedStore(self.features, ownership, cached_nodes)
        self.loader = RankLoader(method, self.model, self.local_features, ownership)
        self.runner.loader = self.loader
        self.reads.is_enabled = False  # A step reads the ranks' rows, not the data set's file.
        self._batch_norms = SynchronisedBatchNorms(self.model, group)
        self._last_drawn: tuple[Batch, Batch, Share] | None = None
        self._observation: Observation | None = None
        self._step_loss = torch.zeros((), device=task.device)
        self._sampler_rng_state = torch.get_rng_state()
        # The ranks' layers must not all draw the same dropout masks from torch's generator.
        torch.manual_seed(seed * group.size + group.rank + 1)
        self.clock.charge("prepare")

    def enable_cuda_graphs(self) -> None:
        """A step waits for other ranks, so it is not replayed."""

    def share_inference(self, create: Callable[[Tensor], Any], nodes: Tensor) -> Any:
        return SharedInference(create, nodes, self.group)

    def _create_sampler(self, method: Method) -> Method:
        return restrict_sampling(method, self._ownership) if self.samples_own_targets else method

    def _draw_batches(self) -> Iterator[Batch]:
        """A sampler that uses torch's generator gets the same state on every rank."""
        batches, sampler = None, self._create_sampler(self.method)
        while True:
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(self._sampler_rng_state)
                batches = batches or self.draw_batches(self._batch_rng, sampler)
                batch = next(batches, StopIteration)
                self._sampler_rng_state = torch.get_rng_state()
            if batch is StopIteration:
                return
            yield batch  # type: ignore[misc]

    def _train_batch(self, batch: Batch) -> tuple[bool, int, Work]:
        whole, share = self._split_batch(batch)
        assert isinstance(whole.targets, Tensor)
        self._loss_scale = share.loss_scale
        fraction = len(share.target_indices) / max(len(whole.targets), 1)
        self._penalty_scale = 1.0 if whole.loss_weights is None else fraction
        self._batch_norms.counts_rows = share.loss_scale > 0 or len(whole.targets) == 0
        _, cost, work = super()._train_batch(share.batch)
        checksum = zlib.crc32(whole.targets.numpy().tobytes())
        rngs = self._batch_rng, self.runner.dropout_rng
        checksums, *columns = self.group.gather_values(
            checksum,
            *(rng.position for rng in rngs),
            cost,
            *vars(work.to_host()).values(),
        ).T
        if checksums.min() != checksums.max():
            raise PluginError(
                "the ranks drew different batches; a sampler must draw from `rng` or from torch"
            )
        for rng in rngs:  # A rank without targets has drawn fewer keys.
            rng.position = int(columns.pop(0).max())
        total_cost, *total_work = (int(by_rank.sum()) for by_rank in columns)
        if len(whole.targets):
            self._apply_gradients()
            self.clock.charge("compute")
            if self._observes:
                self._join_observations(batch, share)
                self.clock.charge("sample")
        return len(whole.targets) > 0, total_cost, Work(*total_work)

    def _split_batch(self, batch: Batch) -> tuple[Batch, Share]:
        """A repeated batch gets the same share, so that the loader keeps its inputs."""
        whole = self.loader.convert_batch(batch)
        if self._last_drawn and self._last_drawn[0] is batch and whole.loss_weights is None:
            _, last_whole, share = self._last_drawn
            if torch.equal(whole.targets, last_whole.targets):  # type: ignore[arg-type]
                return whole, share
        share = self.loader.select_share(whole, may_be_empty=not self._batch_norms.norms)
        self._last_drawn = batch, whole, share
        return whole, share

    def _compute_step(self, step: Step, cost: int) -> None:
        self.loader.prefetch_rows(step)
        self.clock.charge("sample")
        super()._compute_step(step, cost)

    def _fill_history(self, layer_indices: list[int]) -> None:
        super()._fill_history(layer_indices)
        histories, ownership = self.loader.histories, self._ownership
        for index in layer_indices:  # A cached history row would be older than its owner's.
            histories[index] = PartitionedStore(histories[index], ownership, ownership.nodes[:0])
        self.clock.charge("prepare")

    def _add_penalty(self, penalties: list[Tensor], index: int, h: Any, hop: Hop) -> None:
        """A penalty is a mean over rows, so it is scaled even where the loss is a weighted sum."""
        own = list[Tensor]()
        super()._add_penalty(own, index, h, hop)
        penalties += [penalty * self._penalty_scale for penalty in own]

    def _minimise_loss(self, loss: Tensor) -> None:
        loss = loss * self._loss_scale
        loss.backward()
        self._step_loss += loss.detach()

    def _apply_gradients(self) -> None:
        """Sum the gradients and the loss over the ranks in one message, and take the step."""
        parameters = [x for x in self.model.parameters() if x.requires_grad]
        gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in parameters]
        usage = self._step_loss.new_tensor([x.grad is not None for x in parameters])
        parts = [self._step_loss[None], usage, *(x.to_dense().flatten() for x in gradients)]
        total = self.group.sum_in_place(torch.cat(parts))
        loss, usage, *gradients = total.split(list(map(len, parts)))
        for parameter, is_used, gradient in zip(parameters, usage.tolist(), gradients, strict=True):
            parameter.grad = gradient.view_as(parameter) if is_used else None
        self._optimiser.step()
        self._loss_sum += loss[0]
        self._step_loss.zero_()

    def _observe(self, batch: Batch, losses: Tensor, outputs: list[tuple[Tensor, Tensor]]) -> None:
        self._observation = losses, outputs

    def _join_observations(self, batch: Batch, share: Share) -> None:
        """Show an adaptive sampler the whole batch, so that it adapts equally on every rank."""
        join, no_ids = self.group.concatenate, share.target_indices[:0]
        no_outputs = [(no_ids, torch.empty(0, layer.out_width)) for layer in self.model.layers]
        losses, outputs = self._observation or (torch.empty(0), no_outputs)
        self._observation = None
        joined_losses = torch.zeros(len(batch.targets)).index_add_(
            0, join(share.target_indices), join(losses * (share.loss_scale > 0))
        )
        joined_outputs = []
        for ids, rows in outputs:
            nodes, indices = locate_ids(join(ids), no_ids, self.features.num_rows)
            # Ranks that computed the same node agree, so the first one's row serves.
            first = find_first_occurrences(indices, len(nodes))
            joined_outputs.append((nodes, join(rows)[first]))
        super()._observe(batch, joined_losses, joined_outputs)
