"""Initialize a detector with the weights of an earlier run's detector."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cois_lightning.errors import UserError
from cois_lightning.models.detectors import Detector, is_trained_on_boxes
from cois_lightning.runs.saved_model import SavedModel
from cois_lightning.training.prebuilt import UpstreamRun


class WarmStart:
    """The trained detector of the run in `detector.init`.

    Attributes:
        model_digest: The digest of that run's saved model.
        upstream_run: That run's training images, which must include no test image of this run.
    """

    def __init__(self, run_path: str, trust: bool) -> None:
        """Load the detector.

        Args:
            run_path: The value of `detector.init`.
            trust: Whether the saved model may import custom code and use its own URLs.

        Raises:
            UserError: If the run has no detector that was trained on boxes.
        """
        saved_model = SavedModel(run_path, trust)
        source_detector = _find_trained_detector(saved_model.build_model())
        if source_detector is None:
            raise UserError(f"detector.init={run_path} holds no detector that COIS trained.")
        self._run_path = run_path
        self._source_detector = source_detector
        self._skipped_components: list[str] = []
        self.model_digest = saved_model.digest
        remedy = "Start from a run on other images, or repeat that run's holdout with split.file."
        self.upstream_run = UpstreamRun(
            override=f"detector.init={run_path}",
            training_hashes=saved_model.load_training_hashes(),
            remedy=remedy,
            model_directory=saved_model.directory,
        )

    def copy_weights(self, detector: Detector) -> None:
        """Copy the weights of each component whose tensor shapes match.

        The class outputs are copied only if the classes are equal, and all preceding components
        were copied.

        Args:
            detector: The detector to initialize in place.

        Raises:
            UserError: If the trunks don't match.
        """
        self._skipped_components = []
        source_components = self._source_detector.get_transferable_components()
        for name, component in detector.get_transferable_components().items():
            source_state = source_components[name].state_dict() if name in source_components else {}
            is_compatible = _get_shapes(source_state) == _get_shapes(component.state_dict())
            if name == "trunk" and not is_compatible:
                raise UserError(
                    f"The detector in {self._run_path} has another kind of trunk. "
                    "Use that run's encoder, or remove detector.init."
                )
            if name == "class outputs":
                has_same_classes = detector.classes == self._source_detector.classes
                is_compatible = is_compatible and has_same_classes and not self._skipped_components
            if is_compatible:
                component.load_state_dict(source_state)
            else:
                self._skipped_components.append(name)

    def describe(self) -> str:
        """Return the run's path, and the components that the last `copy_weights` skipped."""
        if not self._skipped_components:
            return self._run_path
        return f"{self._run_path}, except for the {', '.join(self._skipped_components)}"


def _find_trained_detector(model: nn.Module) -> Detector | None:
    """Return the first detector in `model` that is trained on boxes, or None if there is none."""
    module: Any
    for module in model.modules():
        if isinstance(module, Detector) and is_trained_on_boxes(module):
            return module
    return None


def _get_shapes(state: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    """Return the shape of each tensor in a state dict."""
    return {name: tensor.shape for name, tensor in state.items()}
