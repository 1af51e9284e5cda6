"""The manual's links lead somewhere, and its figures are those of the stored records."""

import re

import pytest

import harness
from benchmarks.ranks import DEFAULT_BANDWIDTH_GBITS, list_rows
from tests.commands import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def list_anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_every_relative_link_has_a_target(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in list_anchors(target)), (file, anchor)


def test_the_readmes_figures_are_those_of_the_pages_that_hold_the_results():
    readme, reproduction, speed = (
        (ROOT / name).read_text("utf-8")
        for name in ("README.md", "docs/reproduce.md", "docs/speed.md")
    )
    [(total, reproduced)] = re.findall(r"\| All \| (\d+) \| (\d+) \|", reproduction)
    assert f"[{reproduced} of {total} published scores]" in readme
    for table in speed.split("\n### ")[1:]:  # Whole runs, and then steps.
        ratios = list(map(float, re.findall(r"x \| ([\d.]+)x \|", table)))
        assert f"{min(ratios):.1f} to {max(ratios):.1f} times as fast" in readme


def test_the_readmes_advice_follows_from_the_comparison():
    table = harness.table(ROOT / "results/comparison")
    table["dataset"] = table.dataset.str.partition("@")[0]
    scores = table.pivot(index=["dataset", "method"], columns="layer", values="test_score")
    gains = (scores.sage - scores.gcn).dropna()
    assert (round(gains.min()), round(gains.max())) == (1, 15)
    samplers = table.dropna(subset="sampling_gap").set_index(["method", "dataset", "layer"])
    gaps, margins = samplers.sampling_gap.sort_index(), samplers.sampling_gap_margin.sort_index()
    assert (gaps < margins).all() and gaps["graphsage"].min() > -2
    assert (gaps.abs() < margins)["graphsage", "wordnet"].all()
    assert (round(margins.median(), 1), round(margins.max())) == (0.6, 3)
    for dataset, expected_gap in ("amazon-computers", 0), ("ogbn-arxiv-structure", -8):
        assert round(gaps["clustergcn", dataset, "sage"]) == expected_gap
    smallest = samplers.groupby(["dataset", "layer"]).train_host_mib.idxmin()
    assert {key[0] for key in smallest[["wordnet", "ogbn-arxiv-structure"]]} == {"graphsage"}
    assert scores.loc["ogbn-arxiv-structure"].max(axis=1).idxmax() == "label-propagation"


def test_the_traffic_table_is_that_of_the_records():
    page = (ROOT / "docs/ranks.md").read_text("utf-8")
    rows = list_rows(ROOT / "results/ranks", DEFAULT_BANDWIDTH_GBITS)
    assert len(rows) > 5
    for row in rows:
        assert f"| {' | '.join(row.values())} |" in page
