"""State in words what a report found, as far as its intervals and paired tests support it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cois_lightning.errors import UserError
from cois_lightning.evaluation.paired import compare_over_seeds
from cois_lightning.report.dataset_groups import DatasetGroup
from cois_lightning.report.method_identity import Method
from cois_lightning.report.metric_specs import METRIC_TITLES
from cois_lightning.report.table_model import Cell, ReportTable
from cois_lightning.report.variants import Variant

_MAX_LISTED_NAMES = 3


@dataclass
class Ranking:
    """The method with the highest test score on a dataset, and its paired test with each other.

    Controls, and methods without a score, take no part.

    Attributes:
        leader: The variant with the highest primary metric, or None if there is no method.
        outperformed: The variants for which the interval of the leader's advantage is above 0.
        tied: Those for which it includes 0.
        untested: Those that have other test images, or no interval.
        smallest_advantage: The difference from the best of `outperformed`, and its two bounds.
    """

    leader: Variant | None = None
    outperformed: list[Variant] = field(default_factory=list)
    tied: list[Variant] = field(default_factory=list)
    untested: list[Variant] = field(default_factory=list)
    smallest_advantage: Sequence[float] = ()

    @property
    def leading_methods(self) -> set[Method]:
        """The leader and its ties, if all others are tested and some of them are outperformed."""
        if self.leader is None or self.untested or not self.outperformed:
            return set()
        return {variant.method for variant in (self.leader, *self.tied)}


def rank_methods(dataset: DatasetGroup) -> Ranking:
    """Test the method with the highest score against each other method.

    The leader is called best only if it passes every test, which needs no correction for their
    number.

    Args:
        dataset: The runs on one dataset.

    Returns:
        The ranking of each method's best variant. Those were selected without test scores.
    """
    metric = dataset.metric_spec.primary_metric
    scores = {
        variant: score
        for method, variant in dataset.best_variants.items()
        if not method.controls and (score := variant.compute_mean(metric)) is not None
    }
    if not scores:
        return Ranking()
    leader, *others = sorted(scores, key=lambda variant: -scores[variant])
    ranking = Ranking(leader)
    for variant in others:
        try:
            comparison = compare_over_seeds(
                [run.predictions for run in leader.runs], [run.predictions for run in variant.runs]
            )[metric]
        except UserError:
            ranking.untested.append(variant)
            continue
        bounds = comparison["interval"]
        if not bounds:
            ranking.untested.append(variant)
        elif bounds[0] > 0:
            ranking.outperformed.append(variant)
            ranking.smallest_advantage = ranking.smallest_advantage or [
                comparison["difference"],
                *bounds,
            ]
        else:
            ranking.tied.append(variant)
    return ranking


def describe_dataset_finding(
    dataset: DatasetGroup, ranking: Ranking, tables: Sequence[ReportTable]
) -> str:
    """Describe the result on one dataset.

    Args:
        dataset: The runs on that dataset.
        ranking: Their ranking.
        tables: The dataset's tables, whose paired tests are described if there is one method.

    Returns:
        Sentences, the first of which is the conclusion.
    """
    leader = ranking.leader
    if leader is None:
        if all(method.controls for method in dataset.best_variants):
            return f"On {dataset.title}, only controls were run, which say nothing about a method."
        metric_title = METRIC_TITLES[dataset.metric_spec.primary_metric]
        return f"On {dataset.title}, {metric_title} is undefined for every method."
    name = _quote_names(dataset, [leader])
    score = _describe_score(dataset, leader)
    if ranking.outperformed or ranking.tied or ranking.untested:
        sentences = _describe_ranking(dataset, ranking, name, score)
    else:
        sentences = [f"On {dataset.title}, {name} has {score}."]
        sentences += [_describe_paired_tests(table) for table in tables if table.name == "paired"]
    sentences.append(_describe_constant_baseline(leader))
    return " ".join(filter(None, sentences))


def describe_detector_finding(table: ReportTable) -> str:
    """Describe the detectors' test scores.

    Args:
        table: The table of detectors, which has at least one row.

    Returns:
        The scores of a single detector. Several aren't ranked, since they have no intervals.
    """
    if len(table.rows) > 1:
        return "The detectors' scores have no intervals or paired tests, so none is called best."
    (row,) = table.rows
    scores = [
        f"a {title} of {cell.text}"
        for title, cell in zip(table.columns, row.cells, strict=True)
        if cell.text
    ]
    if not scores:
        return "The detector has no test scores."
    return f"On {row.labels[1]}, the detector has {', '.join(scores)}. These have no intervals."


def get_distinct_name(dataset: DatasetGroup, variant: Variant) -> str:
    """Return the name of a best variant, with its trained layers if another has the same name."""
    names = [other_variant.name for other_variant in dataset.best_variants.values()]
    if names.count(variant.name) > 1:
        return f"{variant.name} ({variant.method.trained_layers})"
    return variant.name


def format_estimate(values: Sequence[float], metric: str, unit: str = "", sign: str = "") -> str:
    """Format an estimate for a sentence, with the digits that the tables show.

    Args:
        values: The estimate, followed by the bounds of its 95% interval if it has one.
        metric: The metric's name, as for `Cell.from_metric`.
        unit: The text after the estimate, such as `%`.
        sign: `+` for a difference.

    Returns:
        Text such as `84.2% (95% interval 80.1 to 87.6)`.
    """
    cell = Cell.from_metric(values[0], metric, values[1:], sign)
    interval = f" (95% interval {' to '.join(cell.interval)})" if cell.interval else ""
    return f"{cell.text}{unit}{interval}".replace("-", "\N{MINUS SIGN}")


def _describe_ranking(dataset: DatasetGroup, ranking: Ranking, name: str, score: str) -> list[str]:
    """Return the sentences on several methods, given the leader's `name` and `score`."""
    if not ranking.tied and not ranking.untested:
        metric = dataset.metric_spec.primary_metric
        unit = " points" if metric == "accuracy" else ""
        advantage = format_estimate(ranking.smallest_advantage, metric, unit, "+")
        return [
            f"On {dataset.title}, {name} is best, with {score}.",
            "It outperforms every other method in a paired test, and the next, "
            f"{_quote_names(dataset, ranking.outperformed[:1])}, by {advantage}.",
        ]
    sentences = [
        f"On {dataset.title}, no method is clearly best.",
        f"The highest score is that of {name}, with {score}.",
    ]
    if ranking.tied:
        tied_names = _quote_names(dataset, ranking.tied)
        sentences.append(f"Paired tests show no clear difference from {tied_names}.")
    if ranking.outperformed:
        sentences.append(
            f"It outperforms {_quote_names(dataset, ranking.outperformed)} in paired tests, not "
            "corrected for their number."
        )
    if ranking.untested:
        sentences.append(
            f"No paired test with {_quote_names(dataset, ranking.untested)} is possible."
        )
    return sentences


def _describe_score(dataset: DatasetGroup, variant: Variant) -> str:
    """Return a phrase with a variant's primary metric and its interval."""
    metric = dataset.metric_spec.primary_metric
    values = [variant.compute_mean(metric) or 0, *(variant.compute_interval(metric) or ())]
    unit = "%" if metric == "accuracy" else ""
    return f"a test {METRIC_TITLES[metric]} of {format_estimate(values, metric, unit)}"


def _describe_constant_baseline(variant: Variant) -> str:
    """Return a sentence on whether a variant's interval excludes the score of no skill, or ""."""
    if bounds := variant.compute_interval("pearson"):
        return "" if bounds[0] > 0 else "That is no clear evidence of a positive correlation."
    bounds = variant.compute_interval("accuracy")
    majority_accuracy = variant.compute_mean("majority_accuracy")
    if not bounds or majority_accuracy is None:
        return ""
    baseline = format_estimate([majority_accuracy], "accuracy", "%")
    relation = "above" if bounds[0] > majority_accuracy else "not clearly above"
    return f"Its accuracy is {relation} the {baseline} of always predicting the majority class."


def _describe_paired_tests(table: ReportTable) -> str:
    """Return a sentence that counts the paired tests of settings by their outcome, or ""."""
    estimates = [row.estimate for row in table.rows if row.estimate and row.kind != "control"]
    if not estimates:
        return ""
    higher_count = sum(low > 0 for _, low, _ in estimates)
    lower_count = sum(high < 0 for _, _, high in estimates)
    tests = table.title[0].lower() + table.title[1:]
    if not higher_count and not lower_count:
        return f"In {tests}, no other setting differs clearly."
    return (
        f"In {tests}, {higher_count} of {len(estimates)} other settings scored clearly higher and "
        f"{lower_count} clearly lower, without a correction for the number of tests."
    )


def _quote_names(dataset: DatasetGroup, variants: Sequence[Variant]) -> str:
    """List the names of a few variants in quotation marks, or count them if there are more."""
    if len(variants) > _MAX_LISTED_NAMES:
        return f"{len(variants)} other methods"
    *others, last = (f"“{get_distinct_name(dataset, variant)}”" for variant in variants)
    return f"{', '.join(others)} and {last}" if others else last
