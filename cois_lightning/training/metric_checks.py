"""Check the options `metrics` and `objective` against the dataset, before any training."""

import torch

from cois_lightning.errors import UserError
from cois_lightning.evaluation.objective import DETECTOR_PREFIX, LOSS
from cois_lightning.runs.custom_metrics import compute_custom_metric
from cois_lightning.runs.metrics import compute_fold_metrics
from cois_lightning.training.plan import RunPlan
from cois_lightning.training.result_writer import make_predictions


def check_metrics(plan: RunPlan) -> None:
    """Compute the run's metrics once, on random predictions for the validation images.

    Args:
        plan: The run.

    Raises:
        UserError: If a custom metric fails, or the run will not record its objective.
    """
    config = plan.context.config
    stage = plan.classifier
    if not stage:
        if config.metrics:
            raise UserError("model=detector predicts no labels. Remove the option metrics.")
        if config.objective and not config.objective.startswith(DETECTOR_PREFIX):
            raise UserError(
                f"objective is {config.objective}, which model=detector does not record. "
                "Use objective=detector_map."
            )
        return
    if not config.metrics and config.objective in (None, LOSS):
        return

    fold = plan.provisional_folds[0]
    shape = (len(fold.val), len(stage.make_output_space(fold).outputs))
    logits = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    outputs = {"index": torch.from_numpy(fold.val), "logits": logits}
    predictions = make_predictions(stage, fold, outputs)
    for name, spec in config.metrics.items():
        compute_custom_metric(name, spec, predictions)
    scores = compute_fold_metrics(predictions, stage.targets.ordered)
    scalar_names = [name for name, value in scores.items() if not isinstance(value, dict)]
    choices = [LOSS, *scalar_names, *config.metrics]
    if config.objective and config.objective not in choices:
        raise UserError(
            f"objective is {config.objective}, which is not recorded for this model and dataset. "
            f"Choose from: {', '.join(choices)}."
        )
