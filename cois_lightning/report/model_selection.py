"""Select a method's hyperparameters separately for each fold, on that fold's validation images.

One selection for all folds would depend on images that other folds test. Only the
result of a search that was rerun with several seeds is taken for all folds.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from statistics import fmean
from typing import Any

from cois_lightning.evaluation.confidence_intervals import compute_confidence_intervals
from cois_lightning.evaluation.metrics import average_defined_values
from cois_lightning.evaluation.objective import Objective
from cois_lightning.report.run_discovery import Run
from cois_lightning.report.variants import Variant, group_by

_TIE_DECIMALS = 6  # validation scores that agree to this many decimals are tied


def find_objective(candidates: Sequence[Variant]) -> Objective | None:
    """Find the metric by which the variants of one method are compared.

    Args:
        candidates: The variants.

    Returns:
        The objective of the first trial of a search, or else the first that a run names. With
        None, the `paired_metrics` apply.
    """
    runs = [run for variant in candidates for run in variant.runs]
    trials_first = sorted(runs, key=lambda run: not run.search)
    return next((run.objective for run in trials_first if run.objective), None)


def rank_variants(candidates: Sequence[Variant], objective: Objective) -> list[Variant]:
    """Sort variants by the mean of `objective` over all folds, as a search does.

    A variant with trials counts by those alone, so rerunning it can't change its rank.

    Args:
        candidates: The variants of one method. A tie goes to the earlier one.
        objective: The validation metric.

    Returns:
        The variants, the best first.
    """

    def compute_key(variant: Variant) -> list[float]:
        """Return the variant's mean sort key."""
        runs = variant.trial_runs or variant.runs
        return _average_sort_keys(objective, [run.metrics for run in runs])

    return sorted(candidates, key=compute_key, reverse=True)


def select_best_variant(candidates: Sequence[Variant]) -> Variant:
    """Select among the variants of one method by their validation scores.

    Args:
        candidates: At least one variant. A tie goes to the earlier one.

    Returns:
        The best trial of a search if it was rerun, or the candidate that is best in every fold, or
        else a new variant that takes each fold from the best candidate for it.
    """
    if len(candidates) == 1:
        return candidates[0]
    objective = find_objective(candidates)
    if objective:
        best_variant = rank_variants(candidates, objective)[0]
        if best_variant.trial_runs and not best_variant.is_trial_only:
            return best_variant
    combined_runs = []
    win_counts = Counter[Variant]()
    for runs_by_variant in _group_by_split(candidates):
        winners = _select_fold_winners(runs_by_variant, objective)
        win_counts.update(winners.values())
        # The n-th combined run takes each fold from the n-th seed of that fold's winner.
        winner_runs = [runs_by_variant[variant] for variant in winners.values()]
        for seed_runs in zip(*winner_runs, strict=False):
            combined_runs.append(_combine_folds(dict(zip(winners, seed_runs, strict=True))))
    if len(win_counts) == 1:
        return next(iter(win_counts))
    description = ", ".join(
        f"{variant.settings_label} in {count}" for variant, count in win_counts.most_common()
    )
    method = candidates[0].method
    return Variant(method, combined_runs, f"by fold ({description})", list(win_counts))


def _group_by_split(variants: Sequence[Variant]) -> list[dict[Variant, list[Run]]]:
    """Return, for each distinct assignment of test images to folds, each variant's runs on it."""
    splits: dict[frozenset[tuple[int, str]], dict[Variant, list[Run]]] = {}
    for variant in variants:
        for assignment, runs in group_by(variant.runs, lambda run: run.test_assignment).items():
            splits.setdefault(assignment, {})[variant] = runs
    return list(splits.values())


def _select_fold_winners(
    runs_by_variant: Mapping[Variant, Sequence[Run]], objective: Objective | None
) -> dict[int, Variant]:
    """Map each fold number of one split to the variant with the best validation scores in it.

    A tie goes to the earlier variant.
    """
    first_run = next(iter(runs_by_variant.values()))[0]
    winners = {}
    for fold_number in _get_fold_metrics(first_run):
        scores = {
            variant: _compute_validation_scores(runs, fold_number, objective)
            for variant, runs in runs_by_variant.items()
        }
        winners[fold_number] = max(scores, key=scores.__getitem__)
    return winners


def _get_fold_metrics(run: Run) -> dict[int, dict[str, Any]]:
    """Return the metrics of each fold by its number. A run without `folds` has a single one."""
    folds = run.metrics.get("folds", [run.metrics | {"fold": 1}])
    return {fold_metrics["fold"]: fold_metrics for fold_metrics in folds}


def _compute_validation_scores(
    runs: Sequence[Run], fold_number: int, objective: Objective | None
) -> list[float]:
    """Return a fold's validation scores, as means over the seeds in `runs`. Higher is better.

    They are the sort key of `objective` or, without one, the two `paired_metrics`. Those are
    rounded to `_TIE_DECIMALS`, and an undefined one is 0.
    """
    if objective:
        scored_runs = [run for run in runs if run.search] or runs
        fold_metrics = [_get_fold_metrics(run)[fold_number] for run in scored_runs]
        return _average_sort_keys(objective, fold_metrics)
    validation = (
        average_defined_values(
            _get_fold_metrics(run)[fold_number].get("validation") for run in runs
        )
        or {}
    )
    return [
        round(validation.get(metric) or 0, _TIE_DECIMALS)
        for metric in runs[0].metric_spec.paired_metrics
    ]


def _average_sort_keys(objective: Objective, metrics_list: Sequence[dict[str, Any]]) -> list[float]:
    """Return the element-wise mean of the sort keys of several runs or folds."""
    keys = [objective.compute_sort_key(metrics) for metrics in metrics_list]
    return [fmean(values) for values in zip(*keys, strict=True)]


def _combine_folds(runs_by_fold: dict[int, Run]) -> Run:
    """Return a run whose predictions and metrics for each fold come from that fold's run."""
    fold_predictions = [
        run.predictions.split_by_fold()[number] for number, run in runs_by_fold.items()
    ]
    fold_metrics = [_get_fold_metrics(run)[number] for number, run in runs_by_fold.items()]
    combined_run = copy(next(iter(runs_by_fold.values())))
    combined_run.predictions = fold_predictions[0].concatenate(*fold_predictions[1:])
    # These two are not stored for each fold, so they cannot be combined. A fold's metrics are
    # restored below only if the runs of all folds have recorded them.
    dropped_keys = {"subsets", "agreement", *fold_metrics[0]}
    metrics = {
        name: value for name, value in combined_run.metrics.items() if name not in dropped_keys
    }
    metrics |= average_defined_values(fold_metrics)
    metrics |= combined_run.predictions.compute_metrics()
    metrics |= combined_run.predictions.compute_class_details()
    metrics["intervals"] = compute_confidence_intervals(combined_run.predictions)
    metrics["folds"] = fold_metrics
    combined_run.metrics = metrics
    return combined_run
