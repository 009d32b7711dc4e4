"""Resolve `--baseline` to the variant that the paired tests compare the others with."""

from collections.abc import Sequence
from pathlib import Path

from cois_lightning.errors import UserError, make_unknown_choice_error
from cois_lightning.report.dataset_groups import DatasetGroup
from cois_lightning.report.variants import Variant


def choose_baselines(datasets: Sequence[DatasetGroup], name: str | None) -> list[Variant | None]:
    """Find the baseline of each dataset.

    Args:
        datasets: The columns of the report.
        name: A variant's name, a method's title, a model, a setting or a run directory. None
            selects the first method of each dataset.

    Returns:
        For each dataset its baseline, or None if `name` matches none of its variants.

    Raises:
        UserError: If `name` matches nothing in any dataset, or several variants in one.
    """
    if name is None:
        return [next(iter(dataset.best_variants.values())) for dataset in datasets]
    baselines = [_find_baseline(dataset, name) for dataset in datasets]
    if not any(baselines):
        variants = [variant for dataset in datasets for variant in dataset.variants]
        choices = [text for variant in variants for text in (variant.method.model, variant.name)]
        raise make_unknown_choice_error("baseline", name, dict.fromkeys(choices))
    return baselines


def _find_baseline(dataset: DatasetGroup, name: str) -> Variant | None:
    """Return the variant of `dataset` that `name` identifies, or None if there is none.

    `name` is tried as a variant's name, a method's title, a model, a settings label and a run
    directory, in that order. Control runs match only if no others do. Raises `UserError` if several
    variants match.
    """
    best_variants = dataset.best_variants.values()
    directory = Path(name).resolve()
    matches = (
        [variant for variant in dataset.variants if variant.name == name]
        or [variant for variant in best_variants if variant.method.title == name]
        or [variant for variant in best_variants if variant.method.model == name]
        or [variant for variant in dataset.variants if variant.settings_label == name]
        or [variant for variant in dataset.variants if _has_run_in(variant, directory)]
    )
    non_controls = [variant for variant in matches if not variant.method.controls]
    matches = non_controls or matches
    if len(matches) > 1:
        choices = " or ".join(f"'{variant.name}'" for variant in matches)
        raise UserError(f"On {dataset.title}, the baseline '{name}' could be {choices}. Give one.")
    return matches[0] if matches else None


def _has_run_in(variant: Variant, directory: Path) -> bool:
    """Return whether the resolved `directory` is that of one of the variant's runs."""
    return any(run.directory.resolve() == directory for run in variant.runs)
