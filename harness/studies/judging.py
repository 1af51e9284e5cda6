"""A verdict for each of a study's published figures and claims."""

import math
from collections import Counter
from collections.abc import Iterator
from statistics import fmean, stdev
from typing import Any

from pandas import DataFrame

from harness.studies.configurations import (
    Configuration,
    average_by_seed,
    select_claim_sides,
    select_score_row,
)
from harness.studies.quantities import QUANTITIES
from harness.studies.study import Claim, Score, Study
from harness.studies.verdicts import compare_paired, get_default_margin, get_tolerance, judge_score

NOT_RUN = "not run"
NO_FINDING = "No cause was found."
CITATION_GRAPHS = ("cora", "citeseer", "pubmed")
COLUMNS = (
    *("study", "kind", "table", "row", "dataset", "synthetic", "quantity", "test"),
    *("published", "published_sd", "ours", "sd", "low", "high", "seeds"),
    *("verdict", "by_claim", "finding", "source"),
)


def compute_verdicts(name: str, study: Study, configurations: list[Configuration]) -> DataFrame:
    """One row for each published figure, and for each claim on each data set."""
    claims = [row for claim in study.claims for row in _create_claim_rows(claim, configurations)]
    verdicts = {(row["row"], row["dataset"]): row["verdict"] for row in claims}
    scores = [
        _create_score_row(score, select_score_row(configurations, score, dataset), verdicts)
        for score in study.scores
        for dataset in score.published
    ]
    rows = [
        row | {"study": name, "source": row["source"] or study.metadata.source}
        for row in scores + claims
    ]
    return DataFrame(rows, columns=COLUMNS)


def format_reproduction_rate(verdicts: DataFrame) -> str:
    """How many published scores on the citation graphs reproduce. Empty if there are none."""
    rows = verdicts[(verdicts["kind"] == "score") & verdicts["dataset"].isin(CITATION_GRAPHS)]
    if rows.empty:
        return ""
    counts = Counter(rows["verdict"])
    direct, by_claim = counts.pop("reproduced", 0), counts.pop("claim holds", 0)
    reproduced = direct + by_claim
    text = (
        f"{reproduced} of {len(rows)} published scores on Cora, Citeseer and Pubmed reproduce "
        f"({reproduced / len(rows):.0%})" + f", {by_claim} of them by their claim" * bool(by_claim)
    )
    rest = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))
    return f"{text}. The rest: {rest}." if rest else f"{text}."


def _create_score_row(
    score: Score, config: Configuration, claims: dict[tuple[str, str], str]
) -> dict[str, Any]:
    dataset = config.dataset
    published, sd = score.published[dataset], score.sd.get(dataset)
    values = [] if config.is_substitute else list(config.get_values(score.quantity).values())
    if config.skip_reason or config.is_substitute:
        verdict = NOT_RUN
    elif score.claim:
        verdict = claims[score.claim, dataset]
        verdict = f"claim {verdict}" if verdict in ("holds", "fails", "inconclusive") else verdict
    else:  # The seeds that finished would flatter a method.
        verdict = config.failure or judge_score(values, published, sd)
    return {
        "kind": "score",
        "table": score.table,
        "row": score.row or config.fields["runs"],
        "dataset": dataset,
        "synthetic": config.synthetic,
        "quantity": score.quantity,
        "test": "" if score.claim else f"within {get_tolerance(sd):g}",
        "published": published,
        "published_sd": sd,
        "ours": fmean(values) if values else math.nan,
        "sd": stdev(values) if len(values) > 1 else math.nan,
        "seeds": len(values),
        "verdict": verdict,
        "by_claim": score.claim,
        "finding": _filter_finding(score.findings.get(dataset, ""), verdict),
        "source": score.source,
    }


def _create_claim_rows(
    claim: Claim, configurations: list[Configuration]
) -> Iterator[dict[str, Any]]:
    is_cost = QUANTITIES[claim.quantity].is_cost
    margin = get_default_margin(claim.relation, is_cost) if claim.margin is None else claim.margin
    relation = "within" if claim.relation == "matches" else claim.relation
    for dataset, (a, b) in select_claim_sides(configurations, claim).items():
        comparison = compare_paired(
            average_by_seed(a, claim.quantity),
            average_by_seed(b, claim.quantity),
            claim.relation,
            margin,
            is_cost,
        )
        failures = (NOT_RUN if config.skip_reason else config.failure for config in a + b)
        verdict = next(filter(None, failures), comparison.verdict)
        synthetic, published = any(config.synthetic for config in a + b), math.nan
        if (pair := claim.published.get(dataset)) and not any(
            config.is_substitute for config in a + b
        ):
            published = pair[0] / pair[1] if is_cost else pair[0] - pair[1]
        yield {
            "kind": "ratio" if is_cost else "difference",
            "table": "",
            "row": claim.text,
            "dataset": dataset,
            "synthetic": synthetic,
            "quantity": claim.quantity,
            "test": f"{relation} {margin:g}",
            "published": published,
            "ours": comparison.mean,
            "low": comparison.low,
            "high": comparison.high,
            "seeds": comparison.pairs,
            "verdict": verdict,
            "by_claim": "",
            "finding": _filter_finding(claim.findings.get(dataset, ""), verdict),
            "source": "",
        }


def _filter_finding(text: str, verdict: str) -> str:
    """A finding explains a miss, so it is shown with nothing else."""
    if verdict in ("higher", "lower"):
        return text or NO_FINDING
    return text if verdict.endswith(("fails", "inconclusive")) else ""
