"""The one way that tests build a Trainer, with every hyper-parameter given."""

from dataclasses import dataclass, fields, replace

import numpy as np
import torch

from harness import Batch, Dataset, Method, Rng
from harness.nn.binding import configure_method
from harness.plugin.method import trains_network
from harness.plugin.registry import Registry
from harness.training.defaults import resolve_protocol
from harness.training.evaluation import Evaluator
from harness.training.loop import fit_model
from harness.training.protocol import Protocol
from harness.training.task import create_task
from harness.training.trainer import Trainer

REGISTRY = Registry()
METHODS = [name for name, kind in REGISTRY.methods.items() if trains_network(kind)]
VARIANTS = [
    *METHODS,
    *(f"graphsage:aggregator={name}" for name in ("sum", "max", "gcn", "pool", "lstm")),
    "graphsage:replace=true,combine=concat,normalise=true",
    "fastgcn-is:precompute=false",
    "fastgcn-is:estimator=released",
    "vrgcn:estimator=ns,precompute=false",
    "vrgcn:estimator=cvd",
    "vrgcn:estimator=cvd,precompute=false",
    "clustergcn:diagonal=1,partitioner=random",
    "graphsaint:sampler=node,normalisation=exact",
    "graphsaint:sampler=edge,normalisation=exact",
    "ladies:estimator=released",
    "sgc:normalisation=row",
]
SMALL = {"batch_size": 8, "parts": 4, "q": 2, "samples": 12, "budget": 6, "coverage": 3}
SMALL |= {"fanouts": (2,), "fanout": 2, "neighbours": 2, "steps": 20}
PROTOCOL = {"layers": 2, "hidden": 6, "epochs": 2, "lr": 0.01, "weight_decay": 0.0}
PROTOCOL |= {"dropout": 0.0, "input_dropout": 0.0, "scaling": "none", "norm": "none"}
NOISY = {"dropout": 0.3, "input_dropout": 0.3}


def create_dataset(edges, num_nodes, train=None, x=None, y=None):
    """Without `train`, all nodes but the last two train. The others validate and test in turn."""
    nodes = np.arange(num_nodes)
    train = nodes[:-2] if train is None else np.asarray(train)
    rest = np.setdiff1d(nodes, train)
    return Dataset.from_arrays(
        "small",
        x=np.random.default_rng(0).normal(size=(num_nodes, 5)) if x is None else x,
        y=nodes % 3 if y is None else y,
        edge_index=np.array(edges, np.int64).reshape(-1, 2).T,
        train=np.isin(nodes, train),
        valid=np.isin(nodes, rest[::2]),
        test=np.isin(nodes, rest[1::2]),
    )


def small(sparse=False, y=None):
    """40 nodes with a hub. Nodes 38 (which trains) and 39 are isolated."""
    rng = np.random.default_rng(1)
    edges = [*rng.integers(38, size=(50, 2)), *((0, v) for v in range(1, 20))]
    x = rng.random((40, 31)) * (rng.random((40, 31)) < 0.06) if sparse else None
    return create_dataset(edges, 40, range(0, 40, 2), x, y)


def arrange_run(spec, dataset=None, inductive=False, layer_classes=(), **protocol):
    """The task, the test nodes, the configured method and the recipe."""
    dataset, protocol = dataset or small(), Protocol(**PROTOCOL | protocol)
    method = spec
    if isinstance(spec, str):
        method = REGISTRY.select([spec])[0]
        given = {pair.partition("=")[0] for pair in spec.partition(":")[2].split(",")}
        left = {entry.name for entry in fields(method)} - given
        method = replace(method, **{name: SMALL[name] for name in left & set(SMALL)})
    task, test = create_task(dataset, dataset.public, inductive, dataset.metric, protocol)
    method = configure_method(
        method, protocol, REGISTRY.layers | {x.name: x for x in layer_classes}
    )
    return task, test, method, resolve_protocol(protocol, method, task)


def create_trainer(spec, dataset=None, inductive=False, seed=0, **protocol):
    task, _, method, recipe = arrange_run(spec, dataset, inductive, **protocol)
    return Trainer(task, method, recipe, seed)


def plugin(batches=None, **hooks):
    """A throwaway method. By default its epoch is one exact batch."""
    members = {"name": "throwaway", "claim": "biased", "batches": batches or _whole} | hooks
    return dataclass(type("Throwaway", (Method,), members))()


def _whole(self, targets, rng):
    yield Batch(targets, [self.exact.rows()] * self.hops)


def draw_batches(trainer, count=1):
    """The batches of `count` epochs, without training on them."""
    rng = Rng(0)
    return [b for _ in range(count) for b in trainer.method.batches(trainer.task.train.nodes, rng)]


def compute_step_logits(trainer, batch, rng=None):
    """One forward pass of training. Without `rng` there is no dropout."""
    loader = trainer.loader
    step = loader.load_step(batch)
    logits, activations = trainer.model(loader.fetch_inputs(step), rng)
    loader.write_history(step, activations)
    return logits


def infer_logits(trainer, nodes):
    return Evaluator(trainer).create_inference(nodes).compute_logits()


def train_epoch(trainer):
    """Returns the epoch's loss."""
    trainer.train_epoch()
    return trainer.get_epoch_loss()


def fit_curve(trainer):
    return fit_model(trainer).validator.get_curve()


def flatten_weights(trainer):
    return torch.cat([x.flatten().float().cpu() for x in trainer.model.state_dict().values()])


def perturb_weights(trainer):
    """Moves every weight, so that no bias is zero and any history is stale."""
    with torch.no_grad():
        for weight in trainer.model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    return trainer
