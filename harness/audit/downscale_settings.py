"""Settings under which a method samples on a small graph, found by trying them.

A fan-out above every degree samples nothing. The harness cannot know which setting is the fan-out,
so it lowers each integer setting in turn, and keeps a value only if the blocks get sparser.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, get_args

from harness.audit.blocks import BlockTrial
from harness.audit.config import MethodConfig
from harness.plugin.settings import get_setting_types, get_settings
from harness.tasks.node import NodeTask

# A layer counts as sampled when its blocks hold at most this fraction of their rows' entries.
MAX_DENSITY = 0.75
# Largest first: larger samples vary less, and a single draw hides faults in drawing several.
VALUES = (64, 32, 16, 8, 4, 2, 1)
# It splits the 60 training nodes of the graph 'hubs' into eight full batches and a smaller one.
SMALL_BATCH_SIZE = 7
_DRAWS = 16


def downscale_settings(config: MethodConfig, task: NodeTask) -> MethodConfig:
    """The settings that were given are kept, and so is the claim."""
    claim, num_dense = config.configure_method().claim, _count_dense_layers(config, task)
    for name, values in _list_lower_values(config):
        for value in values if num_dense else ():
            # The user did not ask for this value, so it is no fault if the plugin rejects it.
            with suppress(Exception):
                lowered = config.with_settings({name: value})
                count = _count_dense_layers(lowered, task)
                if count < num_dense and lowered.configure_method().claim == claim:
                    config, num_dense = lowered, count
                    break
    return config


def find_small_batch_setting(config: MethodConfig, task: NodeTask) -> dict[str, int]:
    """If an epoch is one batch, return the first setting that splits it and keeps the claim."""
    claim = config.configure_method().claim
    if _count_batches(config, task) > 1:
        return {}
    for name, values in _list_lower_values(config):
        with suppress(Exception):
            lowered = config.with_settings({name: SMALL_BATCH_SIZE})
            is_valid = SMALL_BATCH_SIZE + 1 in values and lowered.configure_method().claim == claim
            if is_valid and _count_batches(lowered, task) > 1:
                return {name: SMALL_BATCH_SIZE}
    return {}


def _count_dense_layers(config: MethodConfig, task: NodeTask) -> int:
    trial = BlockTrial(config.create_trainer(task), "", 1.0)
    stacks = trial.stack_blocks(list(trial.iterate_batches(_DRAWS)))
    return sum(stack.density > MAX_DENSITY for stack in stacks.values())


def _count_batches(config: MethodConfig, task: NodeTask) -> int:
    return len(list(BlockTrial(config.create_trainer(task), "", 1.0).iterate_batches(1)))


def _list_lower_values(config: MethodConfig) -> Iterator[tuple[str, list[Any]]]:
    """Yield each integer setting that has its default, with the values below that."""
    method_class: Any = type(config.method)
    types = get_setting_types(method_class)
    for name, default in get_settings(config.method).items():
        options = set() if name in config.settings else {types[name], *get_args(types[name])}
        if tuple[int, ...] in options:
            length = len(default) if default else config.protocol.layers
            yield name, [(v,) * length for v in VALUES if not default or v < max(default)]
        elif int in options:
            yield name, [value for value in VALUES if default is None or value < default]
