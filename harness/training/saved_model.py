"""A trained model as one safetensors file, with all that prediction needs."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from harness.data.columns import FeatureColumn, parse_columns
from harness.data.structural import Anchors
from harness.errors import UsageError
from harness.training.scaling import Scaler
from harness.training.transforms import FeatureGroup, FeatureTransform

FORMAT_VERSION = 2
SUFFIX = ".safetensors"


@dataclass(frozen=True)
class Description:
    """Kept as JSON in the file's metadata.

    Attributes:
        settings: The method's settings as its network was built, before `prepare` filled any in.
        settings_in_force, protocol: As in the run's record.
        sparse: Whether the feature transform was given sparse features.
    """

    method: str
    method_digest: str
    settings: dict[str, Any]
    settings_in_force: dict[str, Any]
    protocol: dict[str, Any]
    seed: int
    dataset: str
    data_digest: str
    synthetic: bool
    split: str
    inductive: bool
    metric: str
    valid_score: float
    class_names: list[str]
    multilabel: bool
    columns: tuple[FeatureColumn, ...]
    sparse: bool
    task: str = "node"


@dataclass(frozen=True)
class SavedModel:
    description: Description
    weights: dict[str, Tensor]
    scaler: FeatureTransform
    anchors: Anchors | None

    def to_bytes(self) -> bytes:
        anchors = self.anchors._asdict() if self.anchors else {}
        arrays: dict[str, Any] = {f"weights/{name}": value for name, value in self.weights.items()}
        arrays |= {f"anchors/{name}": value for name, value in anchors.items()}
        # Copies, since safetensors refuses weights that share memory.
        tensors = {
            name: torch.as_tensor(value).cpu().contiguous().clone()
            for name, value in (arrays | _flatten_transform(self.scaler)).items()
            if value is not None
        }
        text = json.dumps(asdict(self.description))
        metadata = {"format_version": str(FORMAT_VERSION), "description": text}
        return save(tensors, metadata | {"sha256": _compute_checksum(text, tensors)})


def read_description(path: Path) -> Description:
    """Reads no tensor."""
    with _open_model(path) as file:
        fields = json.loads(file.metadata()["description"])
        return Description(**fields | {"columns": parse_columns(fields["columns"])})


def read_model(path: Path) -> SavedModel:
    description = read_description(path)
    with _open_model(path) as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _compute_checksum(file.metadata()["description"], tensors) != file.metadata()["sha256"]:
            raise ValueError("checksum")
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups[group][name] = tensor if group == "weights" else tensor.numpy()
    if groups["transform"]:
        transform = _restore_transform(groups["transform"])
    else:  # One scaler for all features, as in every model of format 1.
        scaler = Scaler(description.protocol["scaling"], **groups["scaler"])
        transform = FeatureTransform((FeatureGroup(None, scaler),))
    anchors = Anchors(**groups["anchors"]) if groups["anchors"] else None
    return SavedModel(description, groups["weights"], transform, anchors)


def _flatten_transform(transform: FeatureTransform) -> dict[str, np.ndarray | None]:
    """Arrays by tensor name. The name of a group's tensor holds its number and its scaling."""
    indices, scaler = transform.groups[0]
    if indices is None:
        return {"scaler/mean": scaler.mean, "scaler/scale": scaler.scale}
    arrays = {"transform/means": transform.means, "transform/missing": transform.missing}
    for number, (indices, scaler) in enumerate(transform.groups):
        fields = {"indices": indices, "mean": scaler.mean, "scale": scaler.scale}
        arrays |= {f"transform/{number}/{scaler.scaling}/{k}": v for k, v in fields.items()}
    return arrays


def _restore_transform(arrays: dict[str, np.ndarray]) -> FeatureTransform:
    means, missing = arrays.pop("means"), arrays.pop("missing")
    fields: dict[tuple[int, Any], dict[str, np.ndarray]] = defaultdict(dict)
    for name, array in arrays.items():
        number, scaling, field = name.split("/")
        fields[int(number), scaling][field] = array
    groups = tuple(
        FeatureGroup(group.pop("indices"), Scaler(scaling, **group))
        for (_, scaling), group in sorted(fields.items())
    )
    return FeatureTransform(groups, means, missing)


@contextmanager
def _open_model(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            if (version := int(file.metadata()["format_version"])) > FORMAT_VERSION:
                raise UsageError(
                    f"{path} has format {version}, and this version reads up to format "
                    f"{FORMAT_VERSION}; upgrade gnn-harness"
                )
            yield file
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read the model {path}: {error}") from error
    except (SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged, or was not written by run --save-model") from error


def _compute_checksum(text: str, tensors: dict[str, Tensor]) -> str:
    """safetensors checks the layout, but would not notice a changed weight."""
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
