import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import torch
from harness import Operator, Rng, random_walks
from harness.kernels import Aggregation, backend
from harness.kernels.attention import attend
from harness.kernels.autograd import aggregate_maximum, apply_dropout
from harness.kernels.cpu import compilation
from tests.graphs import CPU, graph_of, noise, ring
from tests.kernels.attention_reference import make_inputs, make_matrix
from tests.trainers import METHODS, create_dataset, draw_batches, create_trainer

def compute_attention():
    matrix = make_matrix([3, 0, 901, *[11, 2] * 1500], 700)
    inputs = make_inputs(matrix, 3, 21)
    out = attend(matrix, *inputs, 0.2, 0.3, 1)
    return out, *torch.autograd.grad(out, inputs, noise(*out.shape))

def compute_results(threads):
    backend(CPU).set_threads(threads)
    assert torch.get_num_threads() == threads
    graph, x = graph_of(*ring(100)), noise(100, 9)
    p = Operator.symmetric(graph)
    blocks = [p.sample(graph.nodes, 1, Rng(0), replace) for replace in (False, True)]
    for name in METHODS:
        batches = draw_batches(create_trainer(name, create_dataset(*ring(100))))
        blocks += [block for batch in batches for block in batch.blocks]
    return [
        *(part for b in blocks for part in (b.rows, b.lengths, b.columns, b.values)),
        random_walks(graph, graph.nodes, 5, Rng(0), 0.3),
        Aggregation(p.rows().weights)(x),
        aggregate_maximum(p.rows().weights, x),
        apply_dropout(x, graph.nodes, 0.5, 1),
        *compute_attention(),
    ]

compilation.MIN_PARALLEL_WORK = 0
print(all(torch.equal(*pair) for pair in zip(*map(compute_results, (1, 2)), strict=True)))
"""


def test_one_and_two_threads_give_identical_blocks_and_sums():
    # Numba fixes the size of its pool on import.
    threads = {"NUMBA_NUM_THREADS": "2", "OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
    output = subprocess.check_output(
        [sys.executable, "-c", SCRIPT], env=os.environ | threads, cwd=Path(__file__).parents[2]
    )
    assert output.strip() == b"True"
