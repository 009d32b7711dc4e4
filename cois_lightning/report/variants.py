"""Group the runs on one dataset by method and settings, pooling their seeds."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any

from cois_lightning.config.flatten import RUNTIME_ONLY_KEYS
from cois_lightning.report.method_identity import Method
from cois_lightning.report.run_discovery import Run

_NON_HYPERPARAMETER_SECTIONS = ("data", "split", "hydra", "search", *RUNTIME_ONLY_KEYS)
_SHORT_DIGEST_LENGTH = 6


@dataclass(eq=False)
class Variant:
    """One method with one choice of hyperparameters: runs that differ only in their seeds.

    Attributes:
        method: The method of all its runs.
        runs: The runs.
        settings_label: The settings that distinguish it from the other variants of its model.
        source_variants: If model selection combined folds of several variants, those variants.
    """

    method: Method
    runs: list[Run]
    settings_label: str = ""
    source_variants: Sequence[Variant] = ()

    @property
    def name(self) -> str:
        """The method's title, followed by `settings_label`."""
        if not self.settings_label:
            return self.method.title
        return f"{self.method.title}: {self.settings_label}"

    @property
    def seed_count(self) -> int:
        """The number of distinct combinations of seeds among the runs."""
        return len({_get_seeds(run) for run in self.runs})

    @property
    def trial_runs(self) -> list[Run]:
        """The runs that are trials of a search."""
        return [run for run in self.runs if run.search]

    @property
    def is_trial_only(self) -> bool:
        """Whether all runs are trials of a search, so that it was not rerun with other seeds."""
        return all(run.search for run in self.runs)

    def get_values(self, *keys: str) -> list[Any]:
        """Look up an entry in the metrics of each run.

        Args:
            *keys: The path of the entry, such as `"validation", "accuracy"`.

        Returns:
            The values of the runs in which the entry is defined.
        """
        values: list[Any] = [run.metrics for run in self.runs]
        for key in keys:
            values = [parent[key] for parent in values if parent.get(key) is not None]
        return values

    def compute_mean(self, *keys: str) -> float | None:
        """Average a metric over the runs.

        Args:
            *keys: The path of the metric, as for `get_values`.

        Returns:
            The mean, or None if the metric is undefined in any run.
        """
        values = self.get_values(*keys)
        return fmean(values) if len(values) == len(self.runs) else None

    def compute_std(self, *keys: str) -> float | None:
        """Compute the sample standard deviation of a metric over the seeds.

        Args:
            *keys: The path of the metric, as for `get_values`.

        Returns:
            The standard deviation, or None with one seed, or if the metric is undefined in any run.
        """
        values = self.get_values(*keys)
        return stdev(values) if self.seed_count > 1 and len(values) == len(self.runs) else None

    def compute_interval(self, metric: str) -> list[float] | None:
        """Average the runs' confidence intervals. Seeds add no images, so they don't narrow it.

        Args:
            metric: The name of a test metric.

        Returns:
            The mean lower and upper bound, or None if no run has an interval.
        """
        run_intervals = self.get_values("intervals", metric)
        return [fmean(bounds) for bounds in zip(*run_intervals, strict=True)] or None


def group_by[Item, Key: Hashable](
    items: Iterable[Item], key: Callable[[Item], Key]
) -> dict[Key, list[Item]]:
    """Group items by a key, which need not be sorted.

    Args:
        items: The items.
        key: Returns the key of an item.

    Returns:
        The items of each key. Keys and items are in the order of their first appearance.
    """
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def build_variants(runs: Iterable[Run]) -> list[Variant]:
    """Pool the runs that differ only in their seeds, and label each pool.

    Args:
        runs: Runs on the same dataset, with the same kind of split.

    Returns:
        The variants, in the order of their first runs.
    """
    pools = group_by(
        runs, lambda run: (Method.from_run(run), frozenset(_get_hyperparameters(run).items()))
    )
    variants = [
        Variant(method, _drop_repeated_trials(pooled_runs))
        for (method, _), pooled_runs in pools.items()
    ]
    _label_code_versions(variants)
    for family in group_by_model(variants):
        _label_settings(family)
    return variants


def group_by_model(variants: Iterable[Variant]) -> list[list[Variant]]:
    """Group variants into families, each of which an ablation table compares.

    Args:
        variants: Variants on the same dataset.

    Returns:
        Lists of the variants that have the same model name, controls and saved model.
    """

    def get_family_key(variant: Variant) -> Hashable:
        """Return the fields of the method that all variants of a family have in common."""
        method = variant.method
        return method.model, method.controls, method.saved_model_digest

    return list(group_by(variants, get_family_key).values())


def describe_differences(settings_list: Sequence[Mapping[str, Any]]) -> list[str]:
    """Label each of several configurations by the settings in which they differ.

    Args:
        settings_list: Flat settings, with hashable values.

    Returns:
        For each configuration, `key=value` pairs that are separated by spaces.
    """
    all_keys = dict.fromkeys(key for settings in settings_list for key in settings)
    varying_keys = [
        key for key in all_keys if len({settings.get(key) for settings in settings_list}) > 1
    ]
    return [
        " ".join(f"{key}={settings[key]}" for key in varying_keys if key in settings)
        for settings in settings_list
    ]


def has_duplicates(labels: Sequence[str]) -> bool:
    """Return whether any of `labels` occurs twice, so that they do not identify their items."""
    return len(set(labels)) < len(labels)


def _drop_repeated_trials(runs: Sequence[Run]) -> list[Run]:
    """Omit each run that repeats a search's trial with the same seeds, so that it counts once."""
    trial_seeds = {_get_seeds(run) for run in runs if run.search}
    return [run for run in runs if run.search or _get_seeds(run) not in trial_seeds]


def _get_seeds(run: Run) -> tuple[Any, ...]:
    """Return the values of all seeds in the run's settings."""
    return tuple(value for key, value in run.settings.items() if _is_seed(key))


def _label_code_versions(variants: Iterable[Variant]) -> None:
    """Add a short digest to the titles of methods that differ only in the user's code."""
    groups = group_by(variants, lambda variant: replace(variant.method, custom_code_digest=""))
    for group in groups.values():
        if len({variant.method.custom_code_digest for variant in group}) == 1:
            continue
        for variant in group:
            if short_digest := variant.method.custom_code_digest[:_SHORT_DIGEST_LENGTH]:
                variant.method = replace(variant.method, origin=f"code {short_digest}")


def _label_settings(family: Sequence[Variant]) -> None:
    """Set each variant's `settings_label` to the `key=value` pairs that distinguish it.

    `family` has the variants of one model. One without such pairs gets "defaults", or "" if it is
    the only one.
    """
    first_runs = [variant.runs[0] for variant in family]
    # The command-line overrides give shorter labels, but may not distinguish the variants.
    labels = describe_differences([_get_overrides(run, first_runs) for run in first_runs])
    if has_duplicates(labels):
        labels = describe_differences([_get_hyperparameters(run) for run in first_runs])
    default_label = "defaults" if len(family) > 1 else ""
    for variant, label in zip(family, labels, strict=True):
        variant.settings_label = label or default_label


def _is_seed(key: str) -> bool:
    """Return whether `key` is `seed`, or ends in `.seed`."""
    return key.rpartition(".")[2] == "seed"


def _is_hyperparameter(key: str) -> bool:
    """Return whether the setting `key` distinguishes the variants of a method."""
    section = key.partition(".")[0]
    return not _is_seed(key) and section not in _NON_HYPERPARAMETER_SECTIONS


def _get_hyperparameters(run: Run) -> dict[str, Any]:
    """Return the settings of `run` that distinguish the variants of a method."""
    return {key: value for key, value in run.settings.items() if _is_hyperparameter(key)}


def _get_overrides(run: Run, family_runs: Sequence[Run]) -> dict[str, str]:
    """Return the run's command-line overrides of hyperparameters, by key.

    For each dotted key that any of `family_runs` overrides, the value is the run's actual setting,
    even if that is a default.
    """
    option_keys = [key for other_run in family_runs for key in other_run.overrides if "." in key]
    option_values = {key: str(run.settings[key]) for key in option_keys if key in run.settings}
    overrides = run.overrides | option_values
    return {key: value for key, value in overrides.items() if _is_hyperparameter(key)}
