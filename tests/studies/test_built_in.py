from dataclasses import replace

import pytest
import torch

import harness
from harness.data import load_dataset
from harness.data.published import PUBLISHED
from harness.plugin.registry import Registry
from harness.studies.configurations import select_claim_sides, select_score_row
from harness.studies.graphs import MIN_LARGE_GRAPH_NODES
from harness.studies.running import expand_configurations
from harness.studies.study import list_built_in_studies, read_study
from harness.studies.verdicts import MIN_CLAIM_PAIRS, MIN_SCORE_SEEDS
from harness.sweep.job import execute
from harness.sweep.machine import choose_hardware
from tests.data import raw_layouts
from tests.trainers import compute_step_logits, create_trainer, small

LARGE = [name for name, entry in PUBLISHED.items() if entry.nodes >= MIN_LARGE_GRAPH_NODES]


@pytest.fixture(scope="module")
def synthetic_datasets(tmp_path_factory):
    """Small graphs, read from the publishers' raw layouts."""
    root = tmp_path_factory.mktemp("raw")
    writers = {
        "reddit": raw_layouts.reddit,
        "reddit2": raw_layouts.graphsaint,
        "ppi": raw_layouts.ppi,
        "ogbn-arxiv": lambda directory: raw_layouts.ogb(directory, "time", False),
        "ogbn-products": lambda directory: raw_layouts.ogb(directory, "sales_ranking", False),
    }
    for name, write in writers.items():
        (root / PUBLISHED[name].folder / "raw").mkdir(parents=True)
        write(root / PUBLISHED[name].folder)
    return {name: load_dataset(name, root) for name in writers}


def test_the_built_in_studies_are_listed():
    names = "clustergcn fastgcn gat gcn gcnii graphsage labor link-samplers links luo ogb platonov"
    assert list(harness.list_studies().study) == f"{names} samplers sgc vrgcn".split()


@pytest.mark.parametrize("name", list_built_in_studies())
def test_every_score_and_claim_has_the_seeds_for_a_verdict_or_the_study_says_so(name):
    study = read_study(name)
    points = expand_configurations(study)
    if any("3 seeds, so no" in text for text in study.metadata.deviations):
        assert min(len(point.seeds) for point in points.values()) == 3
        return
    for score in study.scores:
        for dataset in score.published:
            assert (
                len(points[select_score_row(list(points), score, dataset)].seeds) >= MIN_SCORE_SEEDS
            )
    for claim in study.claims:
        for a, b in select_claim_sides(list(points), claim).values():
            assert min(len(points[config].seeds) for config in a + b) >= MIN_CLAIM_PAIRS


@pytest.mark.parametrize("name", ["clustergcn", "fastgcn", "graphsage", "ogb", "sgc", "vrgcn"])
def test_every_row_on_a_large_graph_runs_on_a_stand_in(name, synthetic_datasets, monkeypatch):
    for only_for_measurements in ("harness.training.experiment._warm_up", "gc.collect"):
        monkeypatch.setattr(only_for_measurements, lambda *arguments: None)
    points = expand_configurations(read_study(name))
    large = [(config, point) for config, point in points.items() if config.dataset in LARGE]
    assert large
    for config, point in large:
        short = point.protocol | {"epochs": 1, "hidden": 8}
        reduced = replace(
            point, datasets=[synthetic_datasets[config.dataset]], seeds=[0], protocol=short
        )
        (job,) = reduced.create_specs(choose_hardware("cpu", None))
        record = execute(job, lambda fraction: None).record
        assert record.status == "ok", (config.fields, record.message)


@pytest.mark.parametrize("name", ["gcnii", "luo", "platonov"])
def test_every_expensive_row_runs_at_a_small_size(name, monkeypatch):
    for only_for_measurements in ("harness.training.experiment._warm_up", "gc.collect"):
        monkeypatch.setattr(only_for_measurements, lambda *arguments: None)
    points = expand_configurations(read_study(name)).values()
    for point in {point.protocol["layer"]: point for point in points}.values():
        protocol = point.protocol | {"epochs": 1, "hidden": 8, "layers": 2}
        reduced = replace(point, datasets=[small()], seeds=[0], protocol=protocol)
        (spec,) = reduced.create_specs(choose_hardware("cpu", None))
        record = execute(spec, lambda fraction: None).record
        assert record.status == "ok", (protocol, record.message)


def test_a_platonov_block_passes_its_input_through_unchanged():
    layer_class = Registry([read_study("platonov").file.parent / "plugins/platonov.py"]).layers[
        "platonov-gcn"
    ]
    options = {"layer": "platonov-gcn", "layers": 3, "activation": "none"}
    trainer = create_trainer("gcn", layer_classes=[layer_class], **options)
    for parameter in trainer.model.layers[1].second.parameters():
        parameter.data.zero_()
    outputs, loader = [], trainer.loader
    step = loader.load_step(trainer.method.batch)
    trainer.model(loader.fetch_inputs(step), None, outputs.append)
    assert (outputs[1] < -0.2).any() and torch.equal(outputs[1], outputs[0][: len(outputs[1])])


def test_gcnii_decays_only_its_convolutions_further():
    gradients = []
    for layer in ("gcnii", "gcnii:extra_decay=0.5"):
        trainer = create_trainer("gcn", layer=layer)
        compute_step_logits(trainer, trainer.method.batch).sum().backward()
        gradients.append([x.linear.weight.grad for x in trainer.model.layers])
    for layer, plain, decayed in zip(trainer.model.layers, *gradients, strict=True):
        torch.testing.assert_close(decayed - plain, 0.5 * layer.aggregates * layer.linear.weight)
