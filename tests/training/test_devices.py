"""Choosing a device, and limits on memory. What needs a device is in tests/gpu."""

import sys
from copy import deepcopy
from dataclasses import replace

import pytest
import torch

import harness
from harness.data.synthetic import SYNTHETIC
from harness.errors import UsageError
from harness.training.devices import choose_device
from harness.training.optimiser import Adam
from harness.training.protocol import Protocol
from harness.training.sizes import parse_size
from tests.trainers import create_trainer


@pytest.mark.parametrize("built_with_cuda", [None, "13.0"])
def test_cuda_without_a_gpu_is_an_error_even_under_the_interpreter(built_with_cuda, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(torch.version, "cuda", built_with_cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto").type == "cpu"
    for call in (harness.run, harness.run_audit, lambda **how: harness.predict("m", "d", **how)):
        with pytest.raises(UsageError, match="CUDA was asked for, but"):
            call(device="cuda")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "tf32"}, "tf32 needs a CUDA device"),
        ({"placement": "tape"}, "placement"),
        ({"memory_limit": "4"}, "such as 4G"),
        ({"memory_limit": "0G"}, "such as 4G"),
    ],
)
def test_mistakes(options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        harness.run(device="cpu", out=tmp_path, **options)


def test_a_size_has_one_spelling():
    assert [parse_size(text) for text in ("2k", "2KiB", "1.5 MB")] == [2048, 2048, 1_500_000]
    assert {Protocol(memory_limit=text).memory_limit for text in ("4g", "4096MiB")} == {"4GiB"}


@pytest.mark.skipif(sys.platform != "linux", reason="a limit on host memory needs Linux")
def test_under_a_limit_full_batch_fails_and_the_sampler_after_it_fits(tmp_path):
    shape = {"nodes": 60_000, "edges": 300_000, "train": 20_000, "valid": 39_000, "classes": 2}
    graph = replace(SYNTHETIC["demo"], **shape | {"features": 4}).generate("synthetic-long")
    few = replace(graph.public, valid=graph.public.valid[:20], test=graph.public.test[:20])
    methods = ["gcn", "graphsage:fanouts=1"]
    options = {"seeds": 1, "epochs": 1, "hidden": 2048, "device": "cpu", "out": tmp_path}
    runs = harness.run(replace(graph, public=few), methods, memory_limit="250M", **options)
    assert list(runs.status) == ["OOM", "ok"]
    assert runs.peak_host_mib[1] < 250


def test_the_optimiser_is_torchs_adam():
    trainer = create_trainer("graphsage", weight_decay=0.1)
    ours, theirs = trainer.model, deepcopy(trainer.model)
    optimisers = (
        Adam(ours, trainer.recipe),
        torch.optim.Adam(theirs.parameters(), 0.01, weight_decay=0.1),
    )
    for step in range(3):
        for network, optimiser in zip((ours, theirs), optimisers, strict=True):
            sum((x + step).sin().sum() for x in list(network.parameters())[step:]).backward()
            optimiser.step()
        theirs.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
