"""What HAG saves on real graphs: python -m benchmarks.hag [DATASET...]

Both methods train GCN's two layers at the default width, and alternate so that they meet the same
conditions. An epoch's time is the median of several.
"""

import sys
from statistics import median
from time import perf_counter
from typing import Any

import pandas as pd

from harness.data import get_default_split, load_dataset, make_split
from harness.nn.binding import configure_method
from harness.plugin.registry import Registry
from harness.training.defaults import resolve_protocol
from harness.training.protocol import Protocol
from harness.training.task import create_task
from harness.training.trainer import Trainer

DATASETS = "cora", "amazon-computers", "tolokers", "ogbn-arxiv-structure"
# The paper's capacity, and on graphs of up to MAX_SEARCHED_NODES a much larger one.
SPECS, MAX_SEARCHED_NODES = ("gcn", "hag", "hag:capacity=4,rounds=12"), 50_000
NUM_EPOCHS = 9


def measure_dataset(name: str) -> list[dict[str, Any]]:
    data, protocol, trainers = load_dataset(name), Protocol(), []
    task, _ = create_task(
        data, make_split(data, get_default_split(data)), False, data.metric, protocol
    )
    specs = SPECS if data.num_nodes <= MAX_SEARCHED_NODES else SPECS[:2]
    for selected in Registry().select(specs):
        configured = configure_method(selected, protocol)
        trainers.append(Trainer(task, configured, resolve_protocol(protocol, configured, task), 0))
    seconds: list[list[float]] = [[] for _ in trainers]
    for _ in range(NUM_EPOCHS + 1):
        for trainer, samples in zip(trainers, seconds, strict=True):
            start = perf_counter()
            trainer.train_epoch()
            samples.append(perf_counter() - start)
    gcn_s, *hag_times = (median(samples[1:]) for samples in seconds)
    graph, rows = task.train_view.graph, []
    for trainer, hag_s in zip(trainers[1:], hag_times, strict=True):
        method: Any = trainer.method
        search_s = trainer.clock.seconds["prepare"] - trainers[0].clock.seconds["prepare"]
        # A sum of k rows takes k - 1 additions.
        num_additions = method.sums.num_reads - method.sums.num_sums
        rows.append(
            {
                "graph": name,
                "capacity": method.capacity,
                "fewer additions": graph.num_entries / num_additions,
                "gcn epoch (ms)": 1000 * gcn_s,
                "hag epoch (ms)": 1000 * hag_s,
                "speed-up": gcn_s / hag_s,
                "search (s)": search_s,
                "epochs to repay": f"{search_s / (gcn_s - hag_s):,.0f}"
                if hag_s < gcn_s
                else "never",
            }
        )
    return rows


if __name__ == "__main__":
    measure_dataset("demo")  # Imports and first calls stay off the clock.
    frame = pd.DataFrame(
        [row for name in sys.argv[1:] or DATASETS for row in measure_dataset(name)]
    )
    print(frame.to_string(index=False, float_format="{:.2f}".format))
