"""Plots of a population."""

from typing import Any

import numpy as np

from fedjax_core._util._checks import check_integer
from fedjax_core._util._optional import require

from .._contents import Contents, rows_of
from ._summary import class_name, find_label, holds_classes

_MAX_BINS, _MAX_COLOURS, _MAX_TICKS = 40, 20, 20


def plot_sizes(contents: Contents, ax: Any) -> Any:
    ax, sizes = _axes(ax), contents.sizes
    if len(sizes) <= _MAX_TICKS:
        order = np.argsort(-sizes, kind="stable")
        ax.bar(range(len(sizes)), sizes[order])
        _name_clients(ax, contents.client_ids[order])
        ax.set(xlabel="Clients, from the largest", ylabel="Examples")
    else:
        _histogram(ax, sizes)
    ax.yaxis.set_major_locator(_whole_numbers())
    ax.set_title(f"{sizes.sum():,} examples of {len(sizes):,} client{'s' * (len(sizes) != 1)}")
    return ax


def _whole_numbers() -> Any:
    ticker = require("matplotlib.ticker", "plot")
    return ticker.MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])


def _name_clients(ax: Any, ids: np.ndarray) -> None:
    names = [str(id).replace("$", r"\$") for id in ids] if len(ids) <= _MAX_TICKS else []
    is_crowded = len(names) * max(map(len, names), default=0) > 50
    ax.set_xticks(
        range(len(names)), names, **({"rotation": 30, "ha": "right"} if is_crowded else {})
    )


def _histogram(ax: Any, sizes: np.ndarray) -> None:
    median, least, most = np.median(sizes), sizes.min(), sizes.max()
    # Edges lie between whole numbers, or some bins would hold more sizes than their neighbours.
    if least > 0 and most > 10 * median:
        edges = np.unique(np.geomspace(least, most + 1, _MAX_BINS).round()) - 0.5
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:,.0f}")
    else:
        width = (most - least) // _MAX_BINS + 1
        edges = np.arange(least, most + width + 1, width) - 0.5
        ax.xaxis.set_major_locator(_whole_numbers())
    ax.hist(sizes, edges, edgecolor="white", linewidth=0.5)
    ax.axvline(median, color="black", linestyle="--", linewidth=1, label=f"median {median:,.10g}")
    ax.set(xlabel="Examples", ylabel="Clients")
    ax.margins(y=0.15)
    ax.legend(frameon=False)


def plot_labels(contents: Contents, label: str | None, max_clients: int, ax: Any) -> Any:
    label = label or find_label(contents)
    if label is None or not holds_classes(contents.columns.get(label)):
        options = [name for name, column in contents.columns.items() if holds_classes(column)]
        raise ValueError(f"`label` must name a column with one class a row: one of {options}.")
    owners = np.flatnonzero(contents.sizes)
    if not len(owners):
        raise ValueError("The data set has no examples to plot.")
    count = min(len(owners), check_integer("max_clients", max_clients, 1))
    shown = owners[np.linspace(0, len(owners) - 1, count).round().astype(int)]
    values, shares = _shares(contents, label, shown)
    # Similar clients side by side: by their most common class, and then by its share.
    order = np.lexsort((-shares.max(axis=1), shares.argmax(axis=1)))
    names = [class_name(contents, label, value) for value in values.tolist()]

    ax = _axes(ax)
    draw = _stacked_bars if len(names) <= _MAX_COLOURS else _heat_map
    draw(ax, shares[order], names, label)
    _name_clients(ax, contents.client_ids[shown[order]])
    part = f"{count} of {len(contents.sizes):,}" if count < len(contents.sizes) else count
    ax.set(xlabel="Clients, by their most common class", xlim=(-0.5, count - 0.5))
    ax.set_title(f"Label mix of {part} client{'s' * (len(contents.sizes) != 1)}")
    return ax


def _shares(contents: Contents, label: str, shown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sizes = contents.sizes[shown]
    labels = contents.columns[label][:][rows_of(np.cumsum(contents.sizes)[shown] - sizes, sizes)]
    values, classes = np.unique(labels, return_inverse=True)
    counts = np.zeros((len(shown), len(values)))
    np.add.at(counts, (np.repeat(np.arange(len(shown)), sizes), classes), 1)
    return values, counts / sizes[:, None]


def _stacked_bars(ax: Any, shares: np.ndarray, names: list[str], label: str) -> None:
    colours = require("matplotlib", "plot").colormaps["tab10" if len(names) <= 10 else "tab20"]
    bottoms = np.cumsum(shares, axis=1) - shares
    bars = [
        ax.bar(range(len(shares)), shares[:, i], 0.9, bottoms[:, i], color=colours(i))
        for i in range(len(names))
    ]
    ax.set(ylabel="Share of a client's examples", ylim=(0, 1))
    ax.legend(
        bars[::-1],
        [name.replace("$", r"\$") for name in names[::-1]],
        title=label,
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        frameon=False,
        ncols=1 + (len(names) > 10),
    )


def _heat_map(ax: Any, shares: np.ndarray, names: list[str], label: str) -> None:
    # On a linear scale, one client with a single class would make all the others look empty.
    roots = require("matplotlib.colors", "plot").PowerNorm(0.5, vmin=0)
    image = ax.imshow(
        shares.T, aspect="auto", origin="lower", interpolation="nearest", cmap="Blues", norm=roots
    )
    ticks = range(0, len(names), -(-len(names) // 12))
    ax.set_yticks(ticks, [names[i].replace("$", r"\$") for i in ticks])
    ax.set_ylabel(f"Class in {label}")
    ax.figure.colorbar(image, ax=ax, label="Share of a client's examples")


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    return require("matplotlib.pyplot", "plot").subplots(figsize=(7, 3.6), layout="constrained")[1]
