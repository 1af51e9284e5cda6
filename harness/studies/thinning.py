"""Smaller records for a study that is to be published."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from harness.records import Curve, Record, Store
from harness.studies.configurations import label_view_rows, list_required_quantities
from harness.studies.storage import read_study_directory


def thin_curves(directory: Path) -> None:
    """Thins each curve that the study does not read. Scores and times to a target stay the same."""
    _, study, configurations = read_study_directory(directory)
    curve_views = [view for view in study.views if view.is_curve]
    kept = [config for view in curve_views for _, config in label_view_rows(configurations, view)]
    kept += [
        config
        for config, quantity in list_required_quantities(study, configurations)
        if quantity == "loss"
    ]
    kept_keys = {record.identity.key for config in kept for record in config.records}
    store = Store(directory)
    for record in (record for config in configurations for record in config.records):
        if record.identity.key not in kept_keys:
            store.save(thin_record(record))


def thin_record(record: Record) -> Record:
    if record.result is None:
        return record
    curve = _keep_new_bests_and_last(record.result.curve)
    return replace(record, result=replace(record.result, curve=curve))


def _keep_new_bests_and_last(curve: Curve) -> Curve:
    kept = np.diff(np.maximum.accumulate(curve.valid_score), prepend=-np.inf) > 0
    kept[-1] = True
    return Curve(**{name: np.array(values)[kept].tolist() for name, values in vars(curve).items()})
