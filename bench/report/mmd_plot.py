"""Plots the results of mmd_speed.py."""

from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from measure import Row

from .mmd import group_by_case, is_peer, list_implementations


class _Panel(NamedTuple):
    key: str
    label: str
    scale: float = 1
    min_value: float = 0


_PANELS = [
    _Panel("seconds", "value and gradient, ms", scale=1e3),
    _Panel("bytes", "added memory, MB (clamped at 1)", scale=1e-6, min_value=1),
    _Panel("gradient_error", "relative error of the gradient"),
]
_MARKERS = "osD^vP"


def _plot_panel(axes: Axes, panel: _Panel, cases: dict[str, dict[str, Row]], names: list[str]) -> None:
    for name_index, name in enumerate(names):
        values = []
        case_indices = []
        for case_index, case_rows in enumerate(cases.values()):
            if name in case_rows:
                values.append(max(case_rows[name][panel.key] * panel.scale, panel.min_value))
                case_indices.append(case_index)
        color = f"C{name_index}"
        axes.scatter(
            values,
            case_indices,
            marker=_MARKERS[name_index % len(_MARKERS)],
            facecolors="none" if is_peer(name) else color,
            edgecolors=color,
            label=name,
            zorder=2,
        )
    axes.set(xscale="log", xlabel=panel.label)
    axes.grid(alpha=0.3)


def plot_results(results: dict[str, Any], path: Path) -> None:
    cases = group_by_case(results["rows"])
    names = list_implementations(results["rows"])
    figure = Figure(figsize=(12, 1.6 + 0.24 * len(cases)), layout="constrained")
    all_axes = figure.subplots(1, len(_PANELS), sharey=True)
    for axes, panel in zip(all_axes, _PANELS, strict=True):
        _plot_panel(axes, panel, cases, names)
    first_axes = all_axes[0]
    first_axes.set_yticks(range(len(cases)), list(cases))
    first_axes.set_ylim(len(cases) - 0.5, -0.5)
    figure.legend(*first_axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(names))
    figure.suptitle(f"MMD² (kernel, n×d) on {results['machine']['hardware']}; lower is better")
    figure.savefig(path, dpi=100)
