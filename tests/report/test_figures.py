import math

import pytest
from scipy import stats

from harness import UsageError, write_report
from harness.records import Curve
from harness.report.figures import build_combined_figures, build_sweep_figure
from harness.report.notes import list_section_notes
from harness.report.palette import Palette
from harness.report.panels import MAX_FIGURE_ROWS, compute_curve_band, find_pareto_front, limit_rows
from harness.report.style import get_style
from harness.report.sweeps import find_sweeps
from harness.report.verdicts import Audit
from tests.records.examples import GPU, make_record
from tests.report.examples import make_budget_runs, make_runs, make_sections


def build_figures(*rows):
    sections = make_sections(*rows)
    return dict(build_combined_figures(sections, Palette(sections)))


def test_the_pareto_front_contains_the_undominated_points():
    points = [(3, 80), (1, 60), (2, 60), (3, 70), (9, 81), (5, 79)]
    assert find_pareto_front(points) == [1, 0, 4]


def test_a_band_is_over_the_best_scores_so_far():
    records = [make_record(seed=0, valid=(60, 80, 70)), make_record(seed=1, valid=(50, 60, 90))]
    times, mean, sd = compute_curve_band(make_sections(records)[0].rows[0])
    assert (times[0], times[-1], mean[0], mean[-1]) == pytest.approx((1, 3, 55, 85))
    assert sd[-1] == pytest.approx(math.sqrt(50))


def test_a_point_is_at_its_rows_cost_and_score_in_its_methods_colour():
    figures = build_figures(
        make_runs(
            "mine", 80, 77, seconds=2, hardware=GPU, peak_device_mib=99.0, train_device_mib=64.0
        )
    )
    for name, cost in {"time": 2, "host-memory": 50, "device-memory": 64}.items():
        [point] = [
            line for line in figures[f"accuracy-{name}"].axes[0].lines if len(line.get_xdata()) == 1
        ]
        assert point.get_xydata()[0] == pytest.approx((cost, 77))
        assert point.get_color() == get_style("mine").colour


@pytest.mark.parametrize("name", ["accuracy-time", "validation-curves"])
def test_a_row_far_behind_leaves_the_scale_and_keeps_its_score(name):
    axes = build_figures(make_runs("a", 80), make_runs("b", 81), make_runs("poor", 40))[name].axes[
        0
    ]
    assert axes.get_ylim()[0] > 70
    assert "40.0" in [text.get_text() for text in axes.texts]


def test_a_curve_that_ends_on_the_scale_stays_on_it():
    axes = build_figures(make_runs("a", 80), make_runs("b", 80), make_runs("c", 76.5))[
        "validation-curves"
    ].axes[0]
    assert "76.5" not in [text.get_text() for text in axes.texts]


def test_every_panel_of_a_synthetic_graph_says_so():
    figures = build_figures(make_runs("a", 80, dataset="demo", synthetic=True))
    assert {figure.axes[0].get_title("left") for figure in figures.values()} == {"demo (synthetic)"}


def test_many_graphs_go_on_in_further_figures():
    figures = build_figures([make_record(dataset=f"d{index}") for index in range(7)])
    assert [len(figures[name].axes) for name in ("accuracy-time", "accuracy-time-2")] == [6, 1]


@pytest.mark.filterwarnings("error")
def test_degenerate_runs_still_make_a_report(tmp_path):
    records = [
        make_record("zero", peak_host_mib=0.0, curve=Curve([1], [1], [0.0], [1.0], [80.0])),
        make_record("gaps", peak_host_mib=math.nan, curve=Curve([1], [1], [1], [1], [math.nan])),
        make_record("unscored", test_score=math.nan),
        make_record(dataset="too-large", status="OOM"),
    ]
    answer = write_report(records, tmp_path).set_index(["dataset", "goal"])["label"]
    assert (answer["cora", "memory"], answer["too-large", "accuracy"]) == ("zero", "")
    with pytest.raises(UsageError, match="give one as `out`"):
        write_report(records)


def get_lines(axes):
    return {line.get_label(): line.get_xydata().tolist() for line in axes.lines}


def test_a_delayed_row_is_not_on_the_pareto_front_of_time():
    figures = build_figures(
        make_runs("a", 80, seconds=9), make_runs("delayed", 81, seconds=1, cpu_contention=True)
    )
    lines = get_lines(figures["accuracy-time"].axes[0])
    assert lines["Pareto front"][0] == pytest.approx([9, 79.98], abs=0.1)
    assert "faint: CPU contention" in lines


def test_the_constant_predictor_is_a_line_or_a_text():
    axes = build_figures(make_runs("a", 80))["accuracy-time"].axes[0]
    assert "constant predictor: 31.0" in [text.get_text() for text in axes.texts]
    axes = build_figures(make_runs("a", 80, constant_test_score=90.0))["accuracy-time"].axes[0]
    assert get_lines(axes)["constant predictor"][0][1] == 90 < axes.get_ylim()[1]


def test_a_figure_of_many_rows_keeps_each_methods_best():
    rows = [make_runs("a", 90 - k / 10, seeds=1, settings={"k": k}) for k in range(100)]
    [section] = make_sections(*rows, make_runs("poor", 40))
    labels = [row.label for row in limit_rows(section).rows]
    assert labels == [*(f"a (k={k})" for k in range(MAX_FIGURE_ROWS - 1)), "poor"]


def build_sweep_figures(*rows):
    [section] = make_sections(*rows)
    return {
        sweep.setting: build_sweep_figure(sweep, section, "title", Palette([section]))
        for sweep in find_sweeps(section)
    }


def test_a_budget_sweep_has_one_line_per_method_with_confidence_bands():
    first = make_budget_runs("a", {1000: 80, 100: 70})
    figures = build_sweep_figures(
        make_runs("gcn", 85), first, make_budget_runs("b", {100: 75, 1000: 78})
    )
    assert list(figures) == ["nodes_per_step"]
    score, time, memory, _ = figures["nodes_per_step"].axes
    assert list(get_lines(score)) == ["a", "b", "exact training"]
    assert get_lines(time)["a"] == [[100, 1], [1000, 10]]
    assert get_lines(memory)["b"] == [[100, 50], [1000, 50]]
    scores = [run.result.test_score for run in first[:4]]
    band = [y for x, y in score.collections[0].get_paths()[0].vertices if x == 1000]
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    assert (min(band), max(band)) == pytest.approx(tuple(expected))


def test_a_sweep_includes_the_default_value_and_keeps_other_settings_apart():
    defaults = {"default_settings": {"fanouts": [10, 10], "replace": False}}
    rows = [
        make_runs("a", 80, seeds=1, settings=fanouts | replace, **defaults)
        for fanouts in ({"fanouts": [25, 25]}, {}, {"fanouts": [5, 5]})
        for replace in ({}, {"replace": True})
    ]
    figures = build_sweep_figures(*rows)
    assert list(figures) == ["fanouts", "replace"]
    axes = figures["fanouts"].axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["5/5", "10/10", "25/25"]
    assert list(get_lines(axes)) == ["a (replace=false)", "a (replace=true)"]


def test_a_legend_marks_the_rows_that_a_limit_stopped():
    figure = build_figures(make_runs("a", 80), make_runs("b", 80, converged=False))["accuracy-time"]
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels[:3] == ["a", "b†", "† stopped by a limit"]


def make_audit_entry(run, budget, variance, **changes):
    identity = run.identity
    return {
        **dict.fromkeys(("method", "label"), identity.method),
        "claim": run.claim,
        "source_digest": identity.source_digest,
        "dataset_digest": identity.data_digest,
        "node_budget": str(budget),
        "reference_model": "sage",
        "sampling_variance": str(variance),
        "sampling_variance_low": str(variance / 2),
        "sampling_variance_high": str(variance * 2),
    } | changes


def test_a_budget_sweep_shows_only_the_variances_that_were_audited_as_run():
    a, b, c = (make_budget_runs(name, {100: 70, 1000: 80}) for name in "abc")
    entries = [
        make_audit_entry(a[0], 100, 99, dataset_digest="another"),
        make_audit_entry(a[0], 100, 99, source_digest="stale"),
        make_audit_entry(a[0], 100, 99, label="a:replace=true"),
        make_audit_entry(a[0], "", 99, edge_budget="100"),
        make_audit_entry(a[0], 1000, 2),
        make_audit_entry(a[0], 100, 8),
        make_audit_entry(b[0], 100, 5, reference_model="gcn"),
        make_audit_entry(b[0], 1000, 5, sampling_variance=""),
        make_audit_entry(c[0], 100, 5, reference_model="own"),
    ]
    [section] = make_sections(a, b, c)
    [sweep] = find_sweeps(section, Audit(entries))
    *_, gcn, sage = build_sweep_figure(sweep, section, "title", Palette([section])).axes
    assert get_lines(gcn) == {"b": [[100, 5]]}
    assert get_lines(sage) == {"a": [[100, 8], [1000, 2]]}
    assert {y for x, y in sage.collections[0].get_paths()[0].vertices if x == 100} == {4, 16}


def test_a_note_names_the_rows_that_missed_their_budget():
    rows = [
        make_runs(name, 80, protocol={"nodes_per_step": 100}, nodes_per_step=work)
        for name, work in [("near", 102.0), ("far", 110.0)]
    ]
    [note] = [each for each in list_section_notes(*make_sections(*rows), ()) if "budget" in each]
    assert "far" in note and "110" in note and "near" not in note
