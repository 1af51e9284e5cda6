"""A study's file: an experiment, with tables that say what was published and what to show."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from harness.errors import UsageError, create_unknown_name_error
from harness.studies.quantities import CURVES, QUANTITIES
from harness.sweep.experiment_file import read_toml

T = TypeVar("T")

# Chooses configurations: each key is `runs`, `method` or a setting, with one value or a list.
Selector = dict[str, Any]

_BUILT_IN_DIRECTORY = Path(__file__).parent


@dataclass(frozen=True)
class StudyMetadata:
    title: str
    source: str
    deviations: list[str] = field(default_factory=list)
    # The rows that run only with `expensive=True`.
    expensive: list[Selector] = field(default_factory=list)


@dataclass(frozen=True)
class DerivedGraph:
    """A graph that the study makes from a data set."""

    of: str
    largest_component: bool = False
    validated_on_last: bool = False
    held_out_apart: bool = False
    generator: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Score:
    """One row of a published table. `published`, `sd` and `findings` go by data set."""

    table: str
    select: Selector
    published: dict[str, float]
    sd: dict[str, float] = field(default_factory=dict)
    row: str = ""
    quantity: Literal["test_score", "valid_score"] = "test_score"
    # The claim that it counts by, where its level cannot be compared.
    claim: str = ""
    source: str = ""
    findings: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Claim:
    """That `a` is above, below or level with `b`, on each data set that both ran on."""

    text: str
    quantity: str
    a: Selector
    relation: Literal["above", "below", "matches"]
    b: Selector
    # A difference, or for a cost a factor.
    margin: float | None = None
    # By data set, the published values of a and b.
    published: dict[str, list[float]] = field(default_factory=dict)
    findings: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class View:
    """A figure, and the table of its numbers."""

    name: str
    title: str
    select: Selector
    y: list[str]
    x: str = ""
    label: str = "{runs}"
    # Quantities for the table alone.
    also: list[str] = field(default_factory=list)
    note: str = ""

    @property
    def is_curve(self) -> bool:
        return self.x in ("epoch", "seconds")

    @property
    def quantities(self) -> list[str]:
        """The columns of its table."""
        return [name for name in (self.x, *self.y, *self.also) if name in QUANTITIES]


@dataclass(frozen=True)
class Study:
    file: Path
    experiment: dict[str, Any]
    metadata: StudyMetadata
    graphs: dict[str, DerivedGraph]
    scores: list[Score]
    claims: list[Claim]
    views: list[View]

    @property
    def name(self) -> str:
        return self.file.stem


def list_built_in_studies() -> dict[str, Path]:
    return {file.stem: file for file in sorted(_BUILT_IN_DIRECTORY.glob("*.toml"))}


def study_titles() -> dict[str, str]:
    return {name: read_study(name).metadata.title for name in list_built_in_studies()}


def read_study(source: str | Path) -> Study:
    """A built-in study by its name, or a TOML file."""
    file = Path(source).expanduser()
    if (
        file.suffix != ".toml"
        and (file := list_built_in_studies().get(str(source), file)).suffix != ".toml"
    ):
        raise create_unknown_name_error("study", str(source), list_built_in_studies())
    tables = read_toml(file)
    try:
        metadata = _parse_table(StudyMetadata, tables.pop("study", {}), "[study]")
        graphs = _check_type(tables.pop("graphs", {}), dict, "graphs")
        study = Study(
            file,
            tables,
            metadata,
            {
                name: _parse_table(DerivedGraph, table, f"[graphs.{name}]")
                for name, table in graphs.items()
            },
            _parse_tables(Score, tables, "scores"),
            _parse_tables(Claim, tables, "claims"),
            _parse_tables(View, tables, "views"),
        )
        _check_names(study)
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
    return study


def _check_names(study: Study) -> None:
    claims = [claim.text for claim in study.claims]
    references: list[tuple[str, str, Any]] = [
        *(("claim", score.claim, claims) for score in study.scores if score.claim),
        *(("quantity", claim.quantity, QUANTITIES) for claim in study.claims),
    ]
    for view in study.views:
        references += [
            ("quantity", name, CURVES if view.is_curve else QUANTITIES) for name in view.y
        ]
        references += [("quantity", name, QUANTITIES) for name in view.also]
        if not view.y or not view.name.replace("-", "").isalnum():
            raise UsageError(f"the view {view.name!r} needs a y, and a name fit for a file")
    for kind, name, known in references:
        if name not in known:
            raise create_unknown_name_error(kind, name, known)
    for claim in study.claims:
        numbers = [number for pair in claim.published.values() for number in pair]
        if any(len(pair) != 2 for pair in claim.published.values()):
            raise UsageError(f"the claim {claim.text!r} needs two published values: a's and b's")
        numbers += [] if claim.margin is None else [claim.margin]
        if QUANTITIES[claim.quantity].is_cost and min(numbers, default=1) <= 0:
            raise UsageError(f"the claim {claim.text!r} is on a cost, so its numbers are above 0")


def _parse_tables[T](kind: type[T], tables: dict[str, Any], key: str) -> list[T]:
    entries = _check_type(tables.pop(key, []), list, key)
    return [
        _parse_table(kind, table, f"[[{key}]] {number}") for number, table in enumerate(entries, 1)
    ]


def _parse_table(kind: Any, table: Mapping[str, Any], location: str) -> Any:
    declared = {entry.name: entry for entry in fields(kind)}
    for key, value in _check_type(table, dict, location).items():
        if key not in declared:
            raise UsageError(f"{location}: {create_unknown_name_error('key', key, declared)}")
        _check_type(value, declared[key].type, f"{location}: {key}")
    for name, entry in declared.items():
        if name not in table and entry.default is entry.default_factory is MISSING:
            raise UsageError(f"{location} needs the key {name}")
    return kind(**table)


def _check_type(value: Any, hint: Any, location: str) -> Any:
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin is Literal:
        if value not in arguments:
            raise UsageError(f"{location} must be one of {', '.join(arguments)}, not {value!r}")
    elif hint is not Any:
        type_names = {str: "text", bool: "true or false", list: "a list", dict: "a table"}
        if type(value) not in ((origin,) if origin in type_names else (int, float)):
            raise UsageError(
                f"{location} must be {type_names.get(origin, 'a number')}, not {value!r}"
            )
        if origin in (list, dict) and arguments:
            for item in value.values() if origin is dict else value:
                _check_type(item, arguments[-1], location)
    return value
