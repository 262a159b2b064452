"""The result of an evaluation, and its text form."""

from dataclasses import dataclass, field

from torch import Tensor

from ..data.errors import escape_unprintable

SAMPLES_COLUMN = "samples"
ZERO_Z_COLUMN = "Z = 0"
REAL_COLUMN = "real"

_METRIC_WIDTH = 26  # characters
_VALUE_WIDTH = 11


@dataclass
class Report:
    """`figures[metric][column]`, where the columns are "samples", "real" and, if requested, "Z = 0"."""

    notes: list[str] = field(default_factory=list)
    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    closest: Tensor | None = None
    """The samples most like copies, then the training row nearest to each: (2, pairs, *shape), in standard units."""

    def add(self, metric: str, column: str, value: float) -> None:
        self.figures.setdefault(metric, {})[column] = value

    def __str__(self) -> str:
        columns = list(next(iter(self.figures.values())))
        lines = [*self.notes, "", _format_line("", columns)]
        for metric, values in self.figures.items():
            cells = [f"{values[column]:.3f}" if column in values else "" for column in columns]
            lines.append(_format_line(escape_unprintable(metric), cells))
        return "\n".join(lines)


def _format_line(label: str, cells: list[str]) -> str:
    aligned_label = label[:_METRIC_WIDTH].ljust(_METRIC_WIDTH)
    return aligned_label + "".join(cell.rjust(_VALUE_WIDTH) for cell in cells)
