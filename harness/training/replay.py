"""Running training steps: eagerly, or as a CUDA graph while the next batch is drawn.

Launching a small step's kernels from Python takes several times as long as running them.
"""

import gc
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from harness.plugin.hop import LearnedAggregation
from harness.plugin.rng import Rng
from harness.training.loader import Loader
from harness.training.padding import PaddedStep, get_step_lengths
from harness.training.step import Step

# The multiply-adds of a forward pass above which the device, not Python, is the bottleneck.
MAX_REPLAYED_COST = 2 * 10**10
# Steps of one structure that run eagerly first, to show which lengths to expect.
NUM_EAGER_STEPS = 3
RELATIVE_PADDING, MIN_PADDING = 1 / 16, 32

# Takes a step and the dropout stream, and returns the activations to be written to history.
type StepFunction = Callable[[Step, Rng], dict[int, Tensor]]


class StepRunner:
    """Runs each step eagerly."""

    num_replayed = 0

    def __init__(self, step_function: StepFunction, loader: Loader, dropout_rng: Rng) -> None:
        self.step_function, self.loader, self.dropout_rng = step_function, loader, dropout_rng

    def run(self, step: Step, cost: int) -> None:
        self.loader.write_history(step, self.step_function(step, self.dropout_rng))

    def synchronise(self) -> None:
        """Order all later device work after the running step. Call it before using the model."""


class CudaGraphRunner(StepRunner):
    """Captures small steps of a fused model in a CUDA graph, and replays it on a second stream."""

    def __init__(self, step_function: StepFunction, loader: Loader, dropout_rng: Rng) -> None:
        super().__init__(step_function, loader, dropout_rng)
        self._runtime = torch.get_device_module(dropout_rng.device)
        self._main_stream = self._runtime.current_stream()
        self._replay_stream = _get_replay_stream(dropout_rng.device)
        self._length_samples: dict[Hashable, list[list[int]]] = {}
        self._captures: dict[Hashable, _Capture] = {}
        # Kept alive while the replay stream may still read its tensors.
        self._running_step: Step | None = None

    def run(self, step: Step, cost: int) -> None:
        self.synchronise()
        # A repeated step is faster eagerly, because it reuses its transposes and inputs.
        is_eager = cost > MAX_REPLAYED_COST or self.loader.is_repeated or len(step.targets) == 0
        is_eager |= any(isinstance(hop.block, LearnedAggregation) for hop in step.hops)
        if is_eager or (capture := self._find_capture(step)) is None:
            return super().run(step, cost)
        capture.padded.load(step)
        for key in capture.keys.used:
            key.fill_(self.dropout_rng.key())
        self._replay_stream.wait_stream(self._main_stream)
        with self._replay_stream:
            capture.graph.replay()
            self.loader.write_history(step, capture.activations)
        self._running_step = step
        self.num_replayed += 1

    def synchronise(self) -> None:
        if self._running_step is not None:
            self._main_stream.wait_stream(self._replay_stream)
            self._running_step = None

    def _find_capture(self, step: Step) -> "_Capture | None":
        signature, lengths = _get_structure_signature(step), get_step_lengths(step)
        capture = self._captures.get(signature)
        if capture and all(map(int.__le__, lengths, capture.padded.capacity)):
            return capture
        samples = self._length_samples.setdefault(signature, [])
        samples.append(lengths)
        if len(samples) <= NUM_EAGER_STEPS:
            return None
        maxima = map(max, zip(*samples, strict=True))
        padded = PaddedStep(step, [int(n * (1 + RELATIVE_PADDING)) + MIN_PADDING for n in maxima])
        self._captures[signature] = capture = self._capture_step(padded)
        return capture

    def _capture_step(self, padded: PaddedStep) -> "_Capture":
        graph, keys = self._runtime.CUDAGraph(), _DeviceKeys(padded.step)
        # torch.cuda.graph would also wait for the device and empty the allocator's cache.
        with self._replay_stream, ExitStack() as cleanup:
            if gc.isenabled():  # Collecting an older graph would invalidate the capture.
                gc.disable()
                cleanup.callback(gc.enable)
            graph.capture_begin()
            cleanup.callback(graph.capture_end)
            return _Capture(graph, padded, keys, self.step_function(padded.step, keys))


class _DeviceKeys(Rng):
    """Dropout keys in device memory, so that each replay can be given new ones."""

    def __init__(self, step: Step) -> None:
        # Every second element, because the kernels are compiled for 16-byte aligned pointers.
        self._slots = step.targets.new_zeros(2 * len(step.hops))[::2].unbind()
        self.used: list[Tensor] = []

    def key(self) -> Any:
        self.used.append(self._slots[len(self.used)])
        return self.used[-1]


@dataclass(frozen=True)
class _Capture:
    graph: Any
    padded: PaddedStep
    keys: _DeviceKeys
    activations: dict[int, Tensor]


def _get_structure_signature(step: Step) -> Hashable:
    """Return all that decides which kernels a step launches."""
    histories = tuple((index, len(access.terms)) for index, access in step.histories.items())
    return step.input_weights is None, histories


@cache
def _get_replay_stream(device: torch.device) -> Any:
    """One per process, because cuBLAS keeps a workspace for each stream that it has used."""
    stream, ones = torch.get_device_module(device).Stream(), torch.ones(16, 16, device=device)
    with stream:
        torch.addmm(ones[0], ones, ones @ ones)
    stream.synchronize()
    return stream
