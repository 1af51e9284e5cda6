"""From a study to its specs, and from those to its directory."""

from dataclasses import dataclass, replace
from pathlib import Path

from harness.data import check_source, compute_facts
from harness.data.download import get_data_root
from harness.data.published import PUBLISHED
from harness.errors import UsageError
from harness.plugin.settings import get_settings
from harness.records import Hardware, Store
from harness.studies.configurations import (
    Configuration,
    list_required_quantities,
    select_configurations,
)
from harness.studies.graphs import GraphLoader, get_display_name
from harness.studies.measuring import measure_missing_quantities
from harness.studies.quantities import QUANTITIES
from harness.studies.storage import write_study_directory
from harness.studies.study import Study
from harness.sweep.experiment import expand_experiment
from harness.sweep.grid import GridPoint
from harness.sweep.job import RunSpec
from harness.sweep.runner import RunOptions, run_specs
from harness.training.protocol import Protocol

# Groups whose names differ only after this separator are one row, with settings by data set.
GROUP_SUFFIX_SEPARATOR = " / "
QUICK_MAX_STEPS = 30


def expand_configurations(study: Study) -> dict[Configuration, GridPoint]:
    """Each with the point that holds it alone. This finds mistakes, and loads no data."""
    points = {}
    for point in expand_experiment(study.experiment, study.file):
        for given in point.datasets:
            # The experiment's reader takes a derived graph's name for a directory, if there is one.
            source = Path(given).name if Path(given).name in study.graphs else given
            check_source(study.graphs[source].of if source in study.graphs else source)
            for choice in point.choices:
                fields = {
                    "runs": point.name.partition(GROUP_SUFFIX_SEPARATOR)[0] or choice.method.name,
                    "dataset": get_display_name(source, study.graphs),
                    "method": choice.method.name,
                }
                settings = get_settings(Protocol()) | point.protocol | get_settings(choice.method)
                single_point = replace(point, datasets=[source], choices=[choice])
                points[Configuration(settings | fields)] = single_point
    try:
        for selector in study.metadata.expensive:
            select_configurations(points, selector)
        list(list_required_quantities(study, list(points)))
    except UsageError as error:
        raise UsageError(f"{study.file}: {error}") from None
    return points


@dataclass(frozen=True)
class StudyPlan:
    study: Study
    specs: dict[Configuration, list[RunSpec]]

    def execute(self, directory: Path, options: RunOptions) -> None:
        """Runs and measures what `directory` lacks."""
        Store(directory).check_writable()
        distinct = {spec.identity.key: spec for specs in self.specs.values() for spec in specs}
        # Seeds outermost, so that a drift in the machine's speed hits both sides of a pair.
        specs = sorted(distinct.values(), key=lambda spec: spec.identity.seed)
        records = run_specs(specs, replace(options, out=directory)) if specs else []
        by_key = {spec.identity.key: record for spec, record in zip(specs, records, strict=True)}
        for config, config_specs in self.specs.items():
            config.records = [by_key[spec.identity.key] for spec in config_specs]
        requests = [
            (spec, record, quantity)
            for config, quantity in list_required_quantities(self.study, list(self.specs))
            for spec, record in zip(self.specs[config], config.records, strict=True)
            if record.result and QUANTITIES[quantity].read is None
        ]
        measure_missing_quantities(directory, requests, options.progress)
        write_study_directory(directory, self.study, list(self.specs))


def create_plan(
    study: Study,
    points: dict[Configuration, GridPoint],
    loader: GraphLoader,
    hardware: Hardware,
    seeds: list[int] | None,
    expensive: bool,
) -> StudyPlan:
    specs: dict[Configuration, list[RunSpec]] = {config: [] for config in points}
    homophily_selectors = [view.select for view in study.views if view.x == "homophily"]
    for config, point in points.items():
        if not expensive and any(map(config.matches, study.metadata.expensive)):
            config.skip_reason = "its rows marked as expensive run only with --expensive"
            continue
        if isinstance(graph := loader.load_graph(point.datasets[0], study.graphs), str):
            config.skip_reason = graph
            continue
        if point.link_split and not point.link_split.exists():
            # A published split cannot be shipped with its study.
            path = get_data_root(loader.data_dir) / "links" / point.link_split.name
            if not path.exists():
                config.skip_reason = "its link split is absent from links/ in the data directory"
                continue
            point = replace(point, link_split=path)
        # A published graph may itself be synthetic, as minesweeper is.
        entry = PUBLISHED.get(config.dataset)
        is_published = entry is not None and entry.nodes == graph.num_nodes
        config.synthetic, config.is_substitute = (
            graph.synthetic,
            graph.synthetic and not is_published,
        )
        if any(map(config.matches, homophily_selectors)):
            config.fields["homophily"] = round(compute_facts(graph)["homophily"] or 0, 2)
        point = replace(point, datasets=[graph], seeds=seeds or point.seeds)
        if loader.quick:
            config.quick = True
            point = replace(
                point, seeds=[0], protocol=point.protocol | {"max_steps": QUICK_MAX_STEPS}
            )
        specs[config] = point.create_specs(hardware)
    return StudyPlan(study, specs)
