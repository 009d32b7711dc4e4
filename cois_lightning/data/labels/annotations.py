"""The raw annotations of an image, before they are interpreted on a label scale."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Annotation(NamedTuple):
    """One label as it is written in its source.

    Attributes:
        text: The label, such as a table cell or the name of a class directory.
        location: The source, such as a file and a line number, for error messages.
    """

    text: str
    location: str


@dataclass
class AnnotatedImage:
    """All annotations of one image.

    Attributes:
        image: The image's path, or the table cell that refers to it.
        consensus: The final label, if the table has one in addition to the raters' annotations.
        annotations: The raters' annotations. A key is `(rater, column)` or, if the table has one
            label column and names no rater, the line number.
        rows: The image's rows of the label table, by line number.
    """

    image: str
    consensus: Annotation | None = None
    annotations: dict[Any, Annotation] = field(default_factory=dict)
    rows: dict[int, dict[str, str]] = field(default_factory=dict)

    @property
    def all_annotations(self) -> list[Annotation]:
        """The raters' annotations, followed by the consensus if there is one."""
        annotations = list(self.annotations.values())
        if self.consensus:
            annotations.append(self.consensus)
        return annotations


def make_labeled_image(image: str, label: object, source: object) -> AnnotatedImage:
    """Create an image with a single annotation.

    Args:
        image: The image's path, relative to the dataset's root.
        label: The label, which is converted to text.
        source: The file or directory that the label comes from, for error messages.

    Returns:
        The annotated image.
    """
    return AnnotatedImage(image, annotations={0: Annotation(str(label), str(source))})
