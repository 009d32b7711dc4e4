"""Group runs by the images that they used, and by how those were split."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cois_lightning.evaluation.objective import Objective
from cois_lightning.report.method_identity import Method
from cois_lightning.report.metric_specs import REGRESSION, MetricSpec, get_custom_metric_names
from cois_lightning.report.model_selection import find_objective, select_best_variant
from cois_lightning.report.run_discovery import Run
from cois_lightning.report.variants import (
    Variant,
    build_variants,
    describe_differences,
    group_by,
    group_by_model,
    has_duplicates,
)


@dataclass
class DatasetGroup:
    """The runs that have the same images, labels and kind of split: a column of the main table.

    Attributes:
        title: The dataset's name, with whatever distinguishes the group from others of that name.
        variants: The runs, pooled by method and settings.
    """

    title: str
    variants: list[Variant]

    @property
    def runs(self) -> list[Run]:
        """The runs of all variants."""
        return [run for variant in self.variants for run in variant.runs]

    @property
    def metric_spec(self) -> MetricSpec:
        """`CLASSIFICATION` or `REGRESSION`, which all runs have in common."""
        return self.runs[0].metric_spec

    @property
    def protocol(self) -> str:
        """The distinct evaluation protocols of the runs."""
        return "; ".join(dict.fromkeys(map(describe_protocol, self.runs)))

    @cached_property
    def best_variants(self) -> dict[Method, Variant]:
        """Each method's best variant by validation score. Test scores are not used."""
        variants_by_method = group_by(self.variants, lambda variant: variant.method)
        return {
            method: select_best_variant(candidates)
            for method, candidates in variants_by_method.items()
        }

    @property
    def custom_metrics(self) -> list[str]:
        """The names of the custom metrics that any run has recorded."""
        names = (name for run in self.runs for name in get_custom_metric_names(run.metrics))
        return list(dict.fromkeys(names))

    @property
    def tested_variants(self) -> list[Variant]:
        """The variants whose test scores are shown: all but the unselected trials of a search."""
        return [
            variant
            for variant in self.variants
            if not variant.is_trial_only or variant is self.best_variants[variant.method]
        ]

    @property
    def ablations(self) -> list[list[Variant]]:
        """The `tested_variants` of each family of `group_by_model` that has more than one."""
        return [family for family in group_by_model(self.tested_variants) if len(family) > 1]

    def get_variants(self, method: Method) -> list[Variant]:
        """Return the variants of `method`."""
        return [variant for variant in self.variants if variant.method == method]

    def get_objective(self, method: Method) -> Objective | None:
        """Return the objective that selects among the variants of `method`, if a run names one."""
        return find_objective(self.get_variants(method))

    def count_trials(self, method: Method) -> int:
        """Count the finished trials of the searches that selected the settings of `method`.

        Args:
            method: One of the group's methods.

        Returns:
            The number, or 0 without a search. It includes trials that are not in the report: a
            search's directory records them, and a rerun has their number in `search_trials`.
        """
        runs = [run for variant in self.get_variants(method) for run in variant.runs]
        counts = {run.search.directory: run.search.trial_count for run in runs if run.search}
        reported_count = sum(1 for run in runs if run.search)  # an interrupted search records fewer
        return max(sum(counts.values()), reported_count, *(run.search_trials for run in runs))

    def count_variants(self, method: Method) -> int:
        """Return the number of hyperparameter choices that were run for `method`."""
        return len(self.get_variants(method))


def group_by_dataset(runs: Iterable[Run]) -> list[DatasetGroup]:
    """Sort runs into the columns of a report.

    Args:
        runs: Finished runs.

    Returns:
        The groups, in the order of their first runs. Controls come after all other runs.
    """
    sorted_runs = sorted(runs, key=lambda run: bool(Method.from_run(run).controls))
    groups = []
    for name, named_runs in group_by(sorted_runs, lambda run: run.dataset_title).items():
        for content_label, content_runs in _group_by_content(named_runs).items():
            for split_label, split_runs in _group_by_split_settings(content_runs).items():
                groups += _group_by_metric_spec(split_runs, name, [content_label, split_label])
    return groups


def describe_protocol(run: Run) -> str:
    """Describe how a run was evaluated.

    Args:
        run: A finished run.

    Returns:
        Text such as `kfold, 1,269 test images in 5 folds`.
    """
    description = f"{run.metrics.get('split', '')}, {run.metrics['test_images']:,} test images"
    fold_count = run.metrics["fold_count"]
    return f"{description} in {fold_count} folds" if fold_count > 1 else description


def _group_by_content(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Group runs by the digest of their images and class labels.

    Each key lists the `data` settings that distinguish its group, or is "version N" if those don't.
    A single group has the key "".
    """

    def get_data_settings(run: Run) -> Hashable:
        """Return the run's `data` section as a dict key."""
        return frozenset(_get_section(run, "data").items())

    digest_by_settings = {
        get_data_settings(run): run.metrics["data_digest"]
        for run in runs
        if not run.metrics.get("shuffled_labels")
    }

    def get_content_key(run: Run) -> Hashable:
        """Return the run's data digest, which shuffling the labels changes.

        A shuffled run therefore gets the digest of an unshuffled run with the same `data` settings,
        or else those settings.
        """
        if not run.metrics.get("shuffled_labels"):
            return run.metrics["data_digest"]
        data_settings = get_data_settings(run)
        return digest_by_settings.get(data_settings, data_settings)

    groups = list(group_by(runs, get_content_key).values())
    labels = describe_differences([_get_section(group[0], "data") for group in groups])
    if has_duplicates(labels):  # the files changed between the runs
        labels = [f"version {number}" for number in range(1, len(groups) + 1)]
    return dict(zip(labels, groups, strict=True))


def _group_by_split_settings(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Group runs by their split settings, ignoring the seed.

    Each key is the group's `split.method`, or the settings that differ if the methods don't
    distinguish the groups. A single group has the key "".
    """
    runs_without_file = [run for run in runs if not run.settings.get("split.file")]
    groups = group_by(runs, lambda run: _get_split_key(run, runs_without_file))
    split_settings = [dict(key) for key in groups]
    labels = [settings.get("split.method", "") for settings in split_settings]
    if len(groups) == 1 or has_duplicates(labels):
        labels = describe_differences(split_settings)
    return dict(zip(labels, groups.values(), strict=True))


def _get_split_key(run: Run, runs_without_file: Sequence[Run]) -> tuple[tuple[str, Any], ...]:
    """Return the run's split settings except the seed, as sorted `(key, value)` pairs.

    A run with `split.file` gets those of the first of `runs_without_file` with the same folds, or
    else a key that names the file. Excluding duplicates adds a pair.
    """
    if split_file := run.settings.get("split.file"):
        matches = (other_run for other_run in runs_without_file if _has_same_folds(run, other_run))
        original_run = next(matches, None)
        if original_run is None:
            return (("split.file", split_file), ("split.method", "file"))
        run = original_run
    settings = _get_section(run, "split")
    settings.pop("split.seed", None)
    if run.metrics.get("excluded_duplicates"):  # unlike a run of 0.1.0 on the same split
        settings["duplicates"] = "excluded"
    return tuple(sorted(settings.items()))


def _group_by_metric_spec(runs: Sequence[Run], name: str, labels: list[str]) -> list[DatasetGroup]:
    """Split `runs` into a group scored as classification and one scored as regression.

    An empty group is omitted. Each title is `name`, with the non-empty `labels` in parentheses.
    Both groups occur on ordinal classes if a model has another output scale, and the second is then
    titled "by correlation".
    """
    runs_by_spec = group_by(runs, lambda run: run.metric_spec is REGRESSION)
    groups = []
    for is_regression, spec_runs in runs_by_spec.items():
        qualifiers = [label for label in labels if label]
        if is_regression and len(runs_by_spec) > 1:
            qualifiers.append("by correlation")
        title = f"{name} ({', '.join(qualifiers)})" if qualifiers else name
        groups.append(DatasetGroup(title, build_variants(spec_runs)))
    return groups


def _has_same_folds(first_run: Run, second_run: Run) -> bool:
    """Return whether two runs have predictions for the same images in the same folds."""
    if not (first_run.has_predictions and second_run.has_predictions):
        return False
    return first_run.test_assignment == second_run.test_assignment


def _get_section(run: Run, section: str) -> dict[str, Any]:
    """Return the run's settings whose keys start with `section` and a dot."""
    return {key: value for key, value in run.settings.items() if key.startswith(f"{section}.")}
