"""Renders sample grids, plots of samples and training curves to the bytes of PNG files.

matplotlib is imported inside the functions, since its import is slow and few commands need it.
"""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..model import BSDEGen
from ..tabular.schema import Column, Schema
from .rows import build_fixed_permutation

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Curve = Mapping[int, float]  # from steps to values
RowSets = dict[str, np.ndarray]  # "real", if given, and then "samples"

# All sizes are heuristic.
_GRID_BORDER = 2  # pixels
_PREVIEW_IMAGE_COUNT = 64
_SQUARE_GRID_CLASS_COUNTS = range(8, 17)  # with these, a preview has one column for each class
_MAX_SQUARE_GRID_IMAGE_ELEMENTS = 2**16
_MAX_PLOTTED_ROWS = 2048
_MAX_PLOTTED_SERIES = 12
_MAX_PANELS = 60
_PANEL_WIDTH = 4  # inches
_PANEL_HEIGHT = 3
_LINE_PANELS_PER_ROW = 3
_COLUMN_PANELS_PER_ROW = 4
_AXIS_QUANTILES = (0.002, 0.998)
_MAX_BIN_COUNT = 40
_MAX_LABELED_LEVELS = 8
_TARGET_CURVE_POINTS = 300
_MIN_UNMARKED_POINTS = 30
_COLORS = {"real": "0.7", "samples": "C0"}


def render_image(image: Tensor) -> bytes:
    """Renders one uint8 image of shape (channels, height, width)."""
    pixels = image.permute(1, 2, 0).squeeze(2).numpy()
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return buffer.getvalue()


def render_image_pairs(pairs: Tensor) -> bytes:
    """Renders (2, count, channels, height, width) in [−1, 1] as two rows of images."""
    pixels = (pairs.flatten(0, 1) + 1) * 127.5
    return _render_grid(pixels.round().to(torch.uint8), column_count=pairs.shape[1])


def render_samples(samples: Tensor, schema: Schema = (), real: Tensor | None = None) -> bytes:
    """Renders uint8 images as a square grid. Series and rows are plotted, together with `real` if it is given.

    Fields, which have four dimensions and a floating-point dtype, are plotted as flat rows.
    """
    if samples.dim() == 4 and samples.dtype == torch.uint8:
        return _render_grid(samples, column_count=math.ceil(math.sqrt(len(samples))))
    if samples.dim() == 4:
        flat_real = None if real is None else real.flatten(1)
        return render_samples(samples.flatten(1), schema, flat_real)

    row_sets: RowSets = {}
    if real is not None:
        row_sets["real"] = real[:_MAX_PLOTTED_ROWS].cpu().numpy()
    row_sets["samples"] = samples[:_MAX_PLOTTED_ROWS].cpu().numpy()
    with _use_plain_text():
        figure = _plot_series(row_sets) if samples.dim() == 3 else _plot_columns(row_sets, schema)
        figure.axes[0].legend(fontsize="small")
        return _render_figure(figure)


def render_preview(model: BSDEGen, data: Tensor) -> bytes:
    """Renders samples from fixed noise. For a model of rows or series, the plots include rows of `data`."""
    if not model.config.is_image:
        real = data[build_fixed_permutation(len(data))[:_MAX_PLOTTED_ROWS]]
        chunks = model.export_chunks(_MAX_PLOTTED_ROWS)
        return render_samples(torch.cat(list(chunks)), model.schema, real)

    labels = _select_preview_labels(model)
    sample_count = _PREVIEW_IMAGE_COUNT if labels is None else len(labels)
    chunks = model.export_chunks(sample_count, labels=labels)
    return render_samples(torch.cat(list(chunks)))


def render_curves(terms: Mapping[str, Curve], distances: Mapping[str, Curve]) -> bytes:
    """Renders one panel for each loss term, one for the quick distance and one for the quick MMD."""
    panels = {name: {name: curve} for name, curve in terms.items()}
    if len(terms) == 2:  # the total equals its only term
        panels.pop("loss", None)
    if distances.get("quick_distance"):
        panels["quick distance"] = {"samples": distances["quick_distance"], "real data": distances.get("floor", {})}
    if distances.get("quick_mmd"):
        panels["quick MMD"] = {"samples": distances["quick_mmd"]}

    figure = _create_figure(len(panels), _LINE_PANELS_PER_ROW)
    for axes, (title, curves) in zip(figure.axes, panels.items(), strict=True):
        _plot_curves(axes, title, curves)
    return _render_figure(figure)


def _select_preview_labels(model: BSDEGen) -> list[str] | None:
    """Cycles through the trained classes, or returns None for an unconditional model."""
    if model.classes is None:
        return None
    class_names = list(model.classes.get_trained_classes())
    class_count = len(class_names)
    sample_count = _PREVIEW_IMAGE_COUNT
    if class_count in _SQUARE_GRID_CLASS_COUNTS and model.config.d_data <= _MAX_SQUARE_GRID_IMAGE_ELEMENTS:
        sample_count = class_count**2
    return [class_names[index % class_count] for index in range(sample_count)]


def _render_grid(images: Tensor, column_count: int) -> bytes:
    """Replaces torchvision's `make_grid`, whose import would double the time of the `sample` command."""
    border = _GRID_BORDER if len(images) > 1 else 0
    empty_cell_count = -len(images) % column_count
    cells = nn.functional.pad(images, (border, 0, border, 0, 0, 0, 0, empty_cell_count))
    cells = cells.unflatten(0, (-1, column_count))  # (grid rows, grid columns, channels, height, width)
    grid = cells.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
    return render_image(nn.functional.pad(grid, (0, border, 0, border)))


@contextmanager
def _use_plain_text() -> Iterator[None]:
    """Column names must not be parsed as TeX, and may have characters for which the font has no glyph."""
    import matplotlib

    with (
        matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def _create_figure(panel_count: int, max_panels_per_row: int) -> "Figure":
    from matplotlib.figure import Figure

    row_count = max(math.ceil(panel_count / max_panels_per_row), 1)
    column_count = max(min(panel_count, max_panels_per_row), 1)
    figure = Figure(figsize=(_PANEL_WIDTH * column_count, _PANEL_HEIGHT * row_count))
    # Fixed margins, since an automatic layout draws the figure twice.
    figure.subplots_adjust(
        left=0.19 / column_count,
        bottom=0.16 / row_count,
        right=0.98,
        top=1 - 0.11 / row_count,
        wspace=0.3,
        hspace=0.4,
    )
    for index in range(panel_count):
        figure.add_subplot(row_count, column_count, index + 1)
    return figure


def _render_figure(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _plot_series(row_sets: RowSets) -> "Figure":
    panel_count = min(row_sets["samples"].shape[2], _MAX_PANELS)
    figure = _create_figure(panel_count, _LINE_PANELS_PER_ROW)
    for index, axes in enumerate(figure.axes):
        for name, series in row_sets.items():
            lines = axes.plot(series[:_MAX_PLOTTED_SERIES, :, index].T, color=_COLORS[name], linewidth=0.8)
            lines[0].set_label(name)
        axes.set_title(f"value {index} over time")
    return figure


def _plot_columns(row_sets: RowSets, schema: Schema) -> "Figure":
    """Plots a histogram of each column, and then scatter plots of the most correlated pairs of numeric columns."""
    reference = row_sets.get("real", row_sets["samples"])
    columns = schema or [Column(f"column {index}", "number", "") for index in range(reference.shape[1])]
    columns = columns[:_MAX_PANELS]
    column_count = len(columns)
    limits = [_compute_axis_limits(reference[:, index]) for index in range(column_count)]
    # The scatter plots fill the last row of histograms, and one more row.
    pair_count = -column_count % _COLUMN_PANELS_PER_ROW + _COLUMN_PANELS_PER_ROW
    pairs = _sort_pairs_by_correlation(reference, columns)[:pair_count]
    figure = _create_figure(column_count + len(pairs), _COLUMN_PANELS_PER_ROW)

    for index, axes in enumerate(figure.axes[:column_count]):
        column = columns[index]
        if column.kind == "category":
            edges = np.arange(len(column.levels) + 1) - 0.5
        else:
            edges = _compute_bin_edges(reference[:, index], limits[index])
        for name, rows in row_sets.items():
            counts, _ = np.histogram(rows[:, index], edges)
            axes.stairs(counts / len(rows), edges, fill=name == "real", color=_COLORS[name], label=name, linewidth=1.2)
        _label_histogram(axes, column, limits[index])

    for (x_index, y_index), axes in zip(pairs, figure.axes[column_count:], strict=True):
        for name, rows in row_sets.items():
            axes.scatter(rows[:, x_index], rows[:, y_index], s=4, linewidths=0, color=_COLORS[name])
        title = f"{columns[y_index].name:.14} against {columns[x_index].name:.14}"
        axes.set(title=title, xlim=limits[x_index], ylim=limits[y_index])
    return figure


def _compute_axis_limits(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.nanquantile(values, _AXIS_QUANTILES))


def _sort_pairs_by_correlation(rows: np.ndarray, columns: Sequence[Column]) -> list[tuple[int, int]]:
    """Returns the index pairs of numeric columns, by descending absolute rank correlation."""
    indices = [index for index, column in enumerate(columns) if column.kind != "category"]
    ranks = rows[:, indices].argsort(0).argsort(0)
    centered_ranks = ranks / len(rows) - 0.5
    scores = np.abs(centered_ranks.T @ centered_ranks)
    pairs = sorted(combinations(range(len(indices)), 2), key=lambda pair: -scores[pair])
    return [(indices[first], indices[second]) for first, second in pairs]


def _compute_bin_edges(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """The bin width is a multiple of the values' resolution. Otherwise discrete values would show as stripes."""
    distinct_values = np.unique(values[np.isfinite(values)]).astype(float)
    resolution = np.diff(distinct_values).min() if len(distinct_values) > 1 else 1.0
    low, high = limits
    values_per_bin = max(np.ceil((high - low) / _MAX_BIN_COUNT / resolution), 1)
    bin_width = resolution * values_per_bin
    first_edge = low - resolution / 2
    bin_count = np.ceil((high - first_edge) / bin_width)
    return first_edge + bin_width * np.arange(bin_count + 1)


def _label_histogram(axes: "Axes", column: Column, limits: np.ndarray) -> None:
    axes.set(title=f"{column.name:.30}", yticks=[])
    if column.kind == "date":
        dates = limits.astype("datetime64[s]").astype("datetime64[D]")
        axes.set_xticks(limits, dates.astype(str))
    elif column.kind == "category":
        levels = column.levels if len(column.levels) <= _MAX_LABELED_LEVELS else ()
        labels = ["empty" if level is None else f"{level!s:.8}" for level in levels]
        axes.set_xticks(range(len(labels)), labels, fontsize="x-small")


def _plot_curves(axes: "Axes", title: str, curves: Mapping[str, Curve]) -> None:
    is_positive = True
    for label, curve in curves.items():
        steps, values = _downsample_curve(curve)
        marker = "." if len(steps) < _MIN_UNMARKED_POINTS else ""
        axes.plot(steps, values, marker=marker, label=label)
        if not np.all(values > 0):
            is_positive = False
    axes.set(title=title, xlabel="step", yscale="log" if is_positive else "linear")
    axes.grid(alpha=0.3)
    if len(curves) > 1:
        axes.legend()


def _downsample_curve(curve: Curve) -> tuple[np.ndarray, np.ndarray]:
    """Returns the means of the steps and of the values over equal windows. The earliest remainder is dropped."""
    window_size = max(len(curve) // _TARGET_CURVE_POINTS, 1)
    points = np.array(list(curve.items()))
    windows = points[len(curve) % window_size :].reshape(-1, window_size, 2)
    means = windows.mean(1)
    return means[:, 0], means[:, 1]
