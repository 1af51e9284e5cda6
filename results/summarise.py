"""Rewrites the README's table and those of docs/reproduce.md, from the table.csv files."""

import re
from pathlib import Path

import pandas as pd

from harness.studies.judging import CITATION_GRAPHS

RESULTS_DIRECTORY = Path(__file__).parent
PAGES = [RESULTS_DIRECTORY.parent / name for name in ("README.md", "docs/reproduce.md")]
# The comparison's layers, in the order of the README's rows.
LAYER_LABELS = {"none": "", "dense": "", "gcn": "plain", "sage": "strong"}
# These studies are counted, and the scores of all others are listed.
COUNTED_STUDIES = ("gcn", "sgc", "fastgcn", "vrgcn", "clustergcn")


def format_table(headings: list[str], rows: list[list[object]]) -> str:
    lines = ["| " + " | ".join(map(str, cells)) + " |\n" for cells in (headings, *rows)]
    return "".join([lines[0], "|---" * len(headings) + "|\n", *lines[1:]])


def format_link(study: str) -> str:
    return f"[{study}](../results/{study}/table.md)"


def format_counts(scores: pd.DataFrame) -> str:
    scores = scores[scores.study.isin(COUNTED_STUDIES) & scores.dataset.isin(CITATION_GRAPHS)]
    is_reproduced = scores.verdict.isin(["reproduced", "claim holds"])
    groups = is_reproduced.groupby(scores.study)
    rows = [[format_link(x), len(flags), flags.sum()] for x, flags in groups]
    rows.append(["All", len(is_reproduced), is_reproduced.sum()])
    return format_table(["Study", "Scores", "Reproduced"], rows)


def format_scores(scores: pd.DataFrame) -> str:
    scores = scores[~scores.study.isin(COUNTED_STUDIES) & (scores.seeds > 0)]
    rounded = scores[["published", "ours"]].astype(float).round(1)
    scores = scores.assign(study=scores.study.map(format_link), **rounded)
    rows = scores[["study", "row", "dataset", "published", "ours", "seeds", "verdict"]].to_numpy()
    headings = ["Study", "Row", "Graph", "Published", "Ours", "Seeds", "Verdict"]
    return format_table(headings, rows.tolist())


def format_gaps(claims: pd.DataFrame) -> str:
    gaps = claims.pivot_table("ours", claims.row.str.split().str[0], "dataset", sort=False)
    rows = [[f"`{name}`", *(f"{gap:+.1f}" for gap in row)] for name, row in gaps.iterrows()]
    return format_table([f"Sampler (seeds: at least {claims.seeds.min()})", *gaps.columns], rows)


def format_comparison(table: pd.DataFrame) -> str:
    def format_cell(row: pd.Series) -> str:
        cost = f"{float(f'{row.time_to_convergence_s:.2g}'):g} s, {row.train_host_mib:.0f} MiB"
        return f"**{row.test_score:.1f}**{'' if row.converged else '†'} ({cost})"

    table = table.assign(cell=table.apply(format_cell, axis=1))
    cells = table.pivot(index=["layer", "method"], columns="dataset", values="cell")
    keys = table[["layer", "method"]].drop_duplicates().itertuples(index=False)
    rows = [
        [f"`{method}`", LAYER_LABELS[layer], *cells.loc[layer, method]]
        for layer, method in sorted(keys, key=lambda key: list(LAYER_LABELS).index(key[0]))
    ]
    graphs = [f"`{name.partition('@')[0]}`" for name in cells.columns]
    return format_table(["Method", "Layer", *graphs], rows)


def render_page(page: Path) -> str:
    """Return the page with a current table after each marker, such as <!-- counts -->."""
    paths = sorted(RESULTS_DIRECTORY.glob("*/study.json"))
    verdicts = pd.concat(pd.read_csv(path.with_name("table.csv")) for path in paths)
    scores = verdicts[verdicts.kind == "score"].reset_index()
    tables = {
        "comparison": format_comparison(pd.read_csv(RESULTS_DIRECTORY / "comparison/table.csv")),
        "counts": format_counts(scores),
        "scores": format_scores(scores),
        "gaps": format_gaps(verdicts[verdicts.study == "samplers"]),
    }
    pattern = r"(<!-- (\w+) -->\n\n)(?:\|.*\n)+"
    return re.sub(pattern, lambda match: match[1] + tables[match[2]], page.read_text("utf-8"))


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render_page(page), "utf-8")
