"""Records for tests, with every field but the ones in question filled in."""

from dataclasses import fields
from datetime import UTC, datetime, timedelta

from harness.records import Curve, Hardware, Identity, Record, Result

CPU = Hardware("cpu", "Test CPU", 2, 8, "Linux")
GPU = Hardware("cuda", "Test GPU", 16, 128, "Linux")
PROTOCOL = {"layers": 2, "hidden": 16, "layer": "gcn", "epochs": 3, "max_steps": None, "lr": 0.01}


def make_record(method="gcn", seed=0, *, minute=0, valid=(60.0, 70.0, 80.0), **changes):
    """A run validated after 1, 2, 3, ... seconds.

    `changes` name fields of the identity, the result or the record. `settings` and `protocol` are
    what was requested; `default_settings` and `default_protocol` fill in what was in force.
    """
    defaults = changes.pop("default_settings", {})
    protocol = PROTOCOL | changes.pop("default_protocol", {})

    def build(kind, **values):
        names = [field.name for field in fields(kind)]
        return kind(**values | {name: changes.pop(name) for name in names if name in changes})

    identity = build(
        Identity,
        dataset="cora",
        split="public",
        inductive=False,
        metric="accuracy",
        method=method,
        settings={},
        protocol={},
        seed=seed,
        hardware=CPU,
        data_digest="data-1",
        source_digest="source-1",
    )
    epochs = list(range(1, len(valid) + 1))
    result = build(
        Result,
        valid_score=max(valid),
        test_score=79.0,
        best_epoch=len(valid),
        epochs=len(valid),
        steps=len(valid),
        prepare_s=0.5,
        sample_s=1.0,
        compute_s=1.5,
        eval_s=0.25,
        peak_host_mib=100.0,
        peak_device_mib=None,
        memory_meter="rss",
        nodes_per_step=10.0,
        edges_per_step=40.0,
        empty_row_share=0.0,
        curve=Curve(epochs, epochs, [*map(float, epochs)], [0.5] * len(valid), list(valid)),
    )
    started = datetime(2020, 1, 1, tzinfo=UTC) + timedelta(minutes=minute)
    record = build(
        Record,
        identity=identity,
        status="ok",
        current_since=started.isoformat(timespec="microseconds"),
        synthetic=False,
        roles=["baseline", "reference"] if method == "gcn" else [],
        claim="exact",
        layer="gcn",
        settings=defaults | identity.settings,
        protocol=protocol | identity.protocol,
        versions={"gnn-harness": "0.1.0"},
        result=result if changes.get("status", "ok") == "ok" else None,
    )
    assert not changes, f"no such fields: {changes}"
    return record
