"""Log a run to Weights & Biases, offline unless `logger.mode` is `online`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from cois_lightning.config.flatten import flatten_config
from cois_lightning.config.schema import Config, LoggerConfig
from cois_lightning.errors import UserError, make_unknown_choice_error
from cois_lightning.runs.run_directory import RunDirectory

if TYPE_CHECKING:  # so that `cois dashboard` does not import torch
    from cois_lightning.structures import Regions

_MODES = ("offline", "online", "disabled")


def check_login(logger_config: LoggerConfig) -> None:
    """Validate the logger's settings, before any slow work starts.

    Args:
        logger_config: The `logger` section.

    Raises:
        UserError: If the mode is unknown, or is `online` without valid credentials.
    """
    os.environ.setdefault("WANDB_SILENT", "true")  # W&B reads it at the login
    if logger_config.mode not in _MODES:
        raise make_unknown_choice_error("logger mode", logger_config.mode, _MODES)
    if logger_config.mode == "online":
        require_login("logger.mode=online")


def require_login(purpose: str) -> None:
    """Log in with the stored credentials, and never let W&B prompt for them.

    Args:
        purpose: The option or command that needs the login, for the error message.

    Raises:
        UserError: If there are no credentials, or W&B rejects them.
    """
    import wandb

    try:
        is_logged_in = wandb.login(prompt=False, verify=False)
    except wandb.Error as error:
        raise UserError(f"W&B rejects the login: {error}") from error
    if not is_logged_in:
        raise UserError(f"{purpose} needs a W&B login. Run `wandb login` or set WANDB_API_KEY.")


class WandbTracker:
    """Logs results and sample images to a W&B run. The Trainer's logger adds the curves.

    Args:
        run: The W&B run. With None, as on every rank but the first, all methods do nothing.
    """

    def __init__(self, run: Any = None) -> None:
        """Keep the W&B run."""
        self.run = run

    def log_results(self, metrics: Mapping[str, Any]) -> None:
        """Log the final scores to the run's summary, and the confusion matrix as a chart.

        Args:
            metrics: The content of `metrics.json`.
        """
        if not self.run:
            return
        self.run.summary.update(_make_summary(metrics))
        confusion = metrics.get("confusion")
        if not confusion:
            return
        import wandb

        # W&B takes one label and one prediction for each image, not counts.
        labels = []
        predictions = []
        for (label, prediction), count in np.ndenumerate(confusion):
            labels += [label] * count
            predictions += [prediction] * count
        chart = wandb.plot.confusion_matrix(None, labels, predictions, metrics["classes"])
        self.run.log({"test/confusion": chart})

    def log_samples(
        self, samples: Sequence[tuple[Image.Image, str, Regions | None]], classes: Sequence[str]
    ) -> None:
        """Log test images with their captions and boxes.

        Args:
            samples: For each image: its pixels, its caption, and its regions if it has any.
            classes: The names of the regions' classes.
        """
        if not self.run:
            return
        images = [
            _make_wandb_image(image, caption, regions, classes)
            for image, caption, regions in samples
        ]
        self.run.log({"test/samples": images})


@contextmanager
def open_wandb_run(
    config: Config, run_directory: RunDirectory, enabled: bool, stages: list[str]
) -> Iterator[WandbTracker]:
    """Start or resume the W&B run of a training run, and finish it on exit.

    Args:
        config: The run's configuration.
        run_directory: Provides the run's id, and the location of the offline files.
        enabled: Whether this process logs. Only the first rank should.
        stages: Which of `detector` and `classifier` are trained by gradient descent.

    Yields:
        A tracker, which does nothing if logging is disabled.
    """
    logger_config = config.logger
    if logger_config.mode == "disabled" or not enabled:
        yield WandbTracker()
        return
    import wandb

    is_online = logger_config.mode == "online"
    settings = flatten_config(asdict(config), stages)
    # W&B reads a dot as nesting, under which `encoder` and `encoder.size` would conflict.
    wandb_config = {key.replace(".", "/"): value for key, value in settings.items()}
    with wandb.init(
        mode="online" if is_online else "offline",
        dir=run_directory.path.resolve(),  # the W&B service may have another working directory
        id=run_directory.run_id,
        resume="allow" if is_online else None,
        project=logger_config.project,
        entity=logger_config.entity,
        group=logger_config.group,
        name=logger_config.name or run_directory.path.resolve().name,
        config=wandb_config,
        settings=wandb.Settings(console="off", save_code=False, x_save_requirements=False),
    ) as run:
        for pattern in ("train/*", "val/*"):
            # In the summary, the last epoch's value could be mistaken for the selected epoch's.
            run.define_metric(pattern, step_metric="epoch", summary="none")
        run.define_metric("detector/*", step_metric="detector/epoch")
        yield WandbTracker(run)


def _make_summary(metrics: Mapping[str, Any]) -> dict[str, object]:
    """Return the entries of the W&B summary, such as `test/accuracy`."""
    detector_metrics = metrics.get("detector", {})
    metrics_by_prefix = {
        "test": metrics,
        "test/agreement": metrics.get("agreement", {}),
        "validation": metrics.get("validation", {}),
        "detector/test": detector_metrics.get("test", {}),
        "detector/validation": detector_metrics.get("validation", {}),
    }
    summary: dict[str, object] = {}
    for prefix, values in metrics_by_prefix.items():
        for name, value in values.items():
            if isinstance(value, float):
                summary[f"{prefix}/{name}"] = value
    summary["random_weights"] = metrics["random_weights"]
    summary["trained_layers"] = ", ".join(metrics["trained_layers"]) or "none"
    return summary


def _make_wandb_image(
    image: Image.Image, caption: str, regions: Regions | None, classes: Sequence[str]
) -> Any:
    """Return a `wandb.Image` with `caption` and the boxes of `regions`, named by `classes`.

    `image` is padded to a square, since W&B lays out a row properly only at one image size.
    """
    import wandb

    side = max(image.size)
    padded_image = Image.new("RGB", (side, side), "white")
    padded_image.paste(image)
    box_overlay = None
    if regions is not None:
        corner_scales = regions.boxes.new_tensor([image.width / side, image.height / side] * 2)
        padded_regions = regions._replace(boxes=regions.boxes * corner_scales)
        box_overlay = _make_box_overlay(padded_regions, classes)
    valid_caption = caption.encode(errors="replace").decode()  # a file name may have surrogates
    return wandb.Image(padded_image, caption=valid_caption, boxes=box_overlay)


def _make_box_overlay(regions: Regions, classes: Sequence[str]) -> dict[str, Any]:
    """Convert one image's regions to the `boxes` argument of `wandb.Image`.

    Regions with a score of 0 are padding, and are omitted.
    """
    columns = [column.tolist() for column in regions]
    box_data = [
        {
            "position": dict(zip(("minX", "minY", "maxX", "maxY"), box, strict=True)),
            "class_id": label,
            "scores": {"score": score},
        }
        for box, score, label in zip(*columns, strict=True)
        if score > 0
    ]
    return {"regions": {"box_data": box_data, "class_labels": dict(enumerate(classes))}}
