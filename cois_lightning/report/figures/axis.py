"""Choose the ticks of an axis, and draw a horizontal one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, floor, isfinite, log10
from typing import Self

from cois_lightning.report.figures.drawing import (
    AXIS_STROKE,
    FONT_SIZE,
    LINE_HEIGHT,
    Line,
    Shape,
    Text,
)
from cois_lightning.report.figures.text_layout import draw_text_block, measure_text, wrap_text

TICK_LENGTH = 2.5

_TARGET_STEP_COUNT = 5
_STEP_MULTIPLIERS = (1, 2, 5, 10)
_MIN_RELATIVE_RANGE = 1e-4  # of the largest value, so that tick labels have few digits
_TICK_DECIMALS = 12  # removes the floating-point error of a multiple of the step
_MIN_LABEL_GAP = 4


@dataclass(frozen=True)
class Axis:
    """A linear axis.

    Attributes:
        title: The quantity and its unit.
        limits: The lowest and the highest value.
        ticks: The value and the label of each tick, in ascending order.
    """

    title: str
    limits: tuple[float, float]
    ticks: Sequence[tuple[float, str]]

    @classmethod
    def from_values(cls, title: str, values: Iterable[float], min_step: float = 1e-9) -> Self:
        """Create an axis with about five steps of a round size.

        Args:
            title: The quantity and its unit.
            values: The values that the axis must contain. Those that aren't finite are ignored.
            min_step: The smallest distance between ticks.

        Returns:
            An axis whose limits are its first and last tick.
        """
        finite_values = [value for value in values if isfinite(value)] or [0]
        lowest = min(finite_values)
        highest = max(finite_values)
        magnitude = max(abs(lowest), abs(highest)) or 1
        value_range = max(highest - lowest or magnitude, _MIN_RELATIVE_RANGE * magnitude)
        exact_step = max(value_range / _TARGET_STEP_COUNT, min_step)
        power_of_ten = 10 ** floor(log10(exact_step))
        round_steps = [power_of_ten * multiplier for multiplier in _STEP_MULTIPLIERS]
        step = next(round_step for round_step in round_steps if round_step >= exact_step)
        first_index = floor(lowest / step)
        last_index = max(ceil(highest / step), first_index + 1)
        tick_values = [
            round(index * step, _TICK_DECIMALS) for index in range(first_index, last_index + 1)
        ]
        ticks = [(value, f"{value:z,.7g}".replace("-", "\N{MINUS SIGN}")) for value in tick_values]
        return cls(title, (tick_values[0], tick_values[-1]), ticks)

    @property
    def label_width(self) -> float:
        """The width of the longest tick label, in points."""
        return max(measure_text(label) for _, label in self.ticks)

    def to_position(self, value: float, start: float, end: float) -> float:
        """Map `value`, clipped to the limits, to a coordinate between `start` and `end`."""
        lowest, highest = self.limits
        fraction = (value - lowest) / (highest - lowest)
        return start + (end - start) * min(max(fraction, 0), 1)


def draw_tick_labels(axis: Axis, left: float, right: float, baseline: float) -> list[Text]:
    """Draw the labels of a horizontal axis: all, or every nth if they would overlap.

    Args:
        axis: The axis.
        left: The x coordinate of its lower limit.
        right: That of its upper limit.
        baseline: The y coordinate of the labels.

    Returns:
        The labels. If the axis has a tick at 0, they include it.
    """
    labels = [
        Text((axis.to_position(value, left, right), baseline), label, "middle")
        for value, label in axis.ticks
    ]
    zero_index = next((index for index, (value, _) in enumerate(axis.ticks) if value == 0), 0)
    min_distance = axis.label_width + _MIN_LABEL_GAP
    for stride in range(1, len(labels)):
        retained = labels[zero_index % stride :: stride]
        distances = (second.position[0] - first.position[0] for first, second in pairwise(retained))
        if all(distance >= min_distance for distance in distances):
            return retained
    return labels[:1]


def draw_horizontal_axis(
    axis: Axis, left: float, right: float, y: float
) -> tuple[list[Shape], float]:
    """Draw an axis with its ticks, labels and title.

    Args:
        axis: The axis.
        left: The x coordinate of its lower limit.
        right: That of its upper limit.
        y: The y coordinate of its line.

    Returns:
        The shapes, and the y coordinate below them.
    """
    shapes: list[Shape] = [Line((left, y), (right, y), AXIS_STROKE)]
    for value, _ in axis.ticks:
        x = axis.to_position(value, left, right)
        shapes.append(Line((x, y), (x, y + TICK_LENGTH), AXIS_STROKE))
    baseline = y + TICK_LENGTH + FONT_SIZE + 1
    shapes += draw_tick_labels(axis, left, right, baseline)
    title_lines = wrap_text(axis.title, right - left)
    title_top = baseline + 4
    title_height = LINE_HEIGHT * len(title_lines)
    title_center = ((left + right) / 2, title_top + title_height / 2)
    shapes += draw_text_block(title_lines, title_center, "middle")
    return shapes, title_top + title_height
