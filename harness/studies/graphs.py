"""The graphs that a study names: which are at hand, and those that it derives."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.data import Dataset, load_dataset
from harness.data.derived import (
    extract_largest_component,
    separate_held_out_nodes,
    validate_on_last_nodes,
)
from harness.data.download import get_data_root, is_downloaded
from harness.data.loading import find_catalogue_name
from harness.data.published import PUBLISHED
from harness.data.synthetic import SYNTHETIC
from harness.errors import UsageError, create_unknown_name_error
from harness.studies.study import DerivedGraph

# A published graph of this many nodes is downloaded only on request, and a quick run leaves it out.
MIN_LARGE_GRAPH_NODES = 50_000


@dataclass
class GraphLoader:
    data_dir: str | Path | None
    download: bool
    quick: bool
    _cache: dict[Any, Dataset | str] = field(default_factory=dict)

    def load_graph(self, source: Any, derived: dict[str, DerivedGraph]) -> Dataset | str:
        """The graph, or the reason why there is none."""
        definition = derived.get(source)
        if (key := (source, repr(definition))) not in self._cache:
            self._cache[key] = (
                self._derive_graph(source, definition) if definition else self._load_source(source)
            )
        return self._cache[key]

    def _load_source(self, source: Any) -> Dataset | str:
        if (entry := PUBLISHED.get(find_catalogue_name(source) or "")) is None:
            return load_dataset(source, self.data_dir)
        is_present = is_downloaded(get_data_root(self.data_dir), entry.folder, entry.downloads)
        if entry.nodes >= MIN_LARGE_GRAPH_NODES and not (is_present or self.download):
            return "its files are absent; --download fetches them"
        if entry.nodes >= MIN_LARGE_GRAPH_NODES and self.quick:
            return "--quick leaves out large published graphs"
        try:
            dataset = load_dataset(source, self.data_dir)
        except UsageError as error:
            if is_present:
                raise
            logging.getLogger("harness").warning(f"{source} is left out: {error}")
            return "its files are absent, and could not be downloaded"
        # Files of another size are not the published graph, whatever their directory is called.
        return dataset if dataset.num_nodes == entry.nodes else replace(dataset, synthetic=True)

    def _derive_graph(self, name: str, definition: DerivedGraph) -> Dataset | str:
        dataset = (
            _generate_graph(name, definition)
            if definition.generator
            else self.load_graph(definition.of, {})
        )
        if isinstance(dataset, str):
            return dataset
        if definition.largest_component:
            dataset = extract_largest_component(dataset)
        if definition.validated_on_last:
            dataset = validate_on_last_nodes(dataset)
        if definition.held_out_apart:
            dataset = separate_held_out_nodes(dataset)
        return replace(dataset, name=name)


def get_display_name(source: Any, derived: dict[str, DerivedGraph]) -> str:
    """What tables call it. A graph that is cut from a data set goes by that data set's name."""
    definition = derived.get(source)
    return Path(definition.of if definition and not definition.generator else source).name


def _generate_graph(name: str, definition: DerivedGraph) -> Dataset:
    if definition.of not in SYNTHETIC:
        error = create_unknown_name_error("synthetic graph", definition.of, SYNTHETIC)
        raise UsageError(f"[graphs.{name}]: {error}")
    for key, value in definition.generator.items():
        if key not in (names := ("local", "same_class", "strays")):
            raise UsageError(
                f"[graphs.{name}]: {create_unknown_name_error('fraction', key, names)}"
            )
        if not 0 <= value <= 1:
            raise UsageError(f"[graphs.{name}]: {key} must be a fraction from 0 to 1")
    changes: dict[str, Any] = definition.generator
    generator = replace(SYNTHETIC[definition.of], **changes)
    if generator.local + generator.same_class > 1:
        raise UsageError(f"[graphs.{name}]: local and same_class must not add up to more than 1")
    return generator.generate(name)
