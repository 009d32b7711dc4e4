"""Detectors, which provide boxes and the trunk whose feature map the boxes are pooled from."""

from torch import Tensor, nn

from cois_lightning.features import Feature, Source
from cois_lightning.models.encoders.backbone import Backbone


class Detector(nn.Module):
    """The base class of detectors. A subclass sets both attributes and implements `detections`.

    A subclass that defines `losses(batch)` is constructed with `classes`, and is trained on box
    annotations. The batch has the values of `get_sources()`, and under `truth` the ground-truth
    boxes as packed regions, `(batch, boxes, 6)`. The method returns scalar losses by name.

    A subclass that defines `set_annotations(packed_regions)` is also constructed with `classes`. It
    receives the ground-truth boxes of all images, `(images, boxes, 6)`, and is not trained.

    Attributes:
        trunk: A backbone whose output is a feature map.
        classes: The class names, which the labels of the detections index.
    """

    trunk: Backbone
    classes: list[str]

    def detections(self) -> Feature | Tensor:
        """Declare the detector's output.

        Returns:
            A feature whose values are packed regions, `(batch, boxes, 6)`, by descending score.
            A detector that knows its dataset's boxes returns them instead, `(images, boxes, 6)`.
        """
        raise NotImplementedError

    def get_sources(self, augmented: bool = False) -> dict[str, Source]:
        """Declare the inputs of `losses`.

        Args:
            augmented: Whether the trunk's input will be augmented.

        Returns:
            The sources, by their names in a batch. The trunk's is `image`.
        """
        return {"image": self.trunk.source(augmented)}

    def get_transferable_components(self) -> dict[str, nn.Module]:
        """Return the submodules that a warm start can copy from another detector, by name."""
        return dict(self.named_children())

    def freeze(self) -> None:
        """Disable all gradients and switch to evaluation mode, so that outputs can be cached."""
        self.trunk.freeze()
        self.requires_grad_(False).eval()


def is_trained_on_boxes(detector: object) -> bool:
    """Check whether a detector needs box annotations to train.

    Args:
        detector: A detector, or its class.

    Returns:
        Whether it has a `losses` method.
    """
    return hasattr(detector, "losses")


def returns_annotations(detector: object) -> bool:
    """Check whether a detector's detections are the dataset's box annotations.

    Args:
        detector: A detector, or its class.

    Returns:
        Whether it has a `set_annotations` method.
    """
    return hasattr(detector, "set_annotations")
