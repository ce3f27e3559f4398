"""Describes a data set: in numbers, in words, in a notebook and in plots."""

import html
from typing import Any

import numpy as np

from fedjax_core._util._checks import check_integer
from fedjax_core._util._optional import require
from fedjax_core._util._text import printable

from ._columns import describe, num_rows
from ._contents import Contents, rows_of

LABEL_NAMES = ("y", "label", "labels", "fine_label", "character")
_MAX_CLASSES = 100_000

_BARS, _BAR_WIDTH, _HEIGHT = 60, 5, 36

_MAX_BINS, _MAX_COLOURS, _MAX_TICKS = 40, 20, 20


def _find_label(contents: Contents) -> str | None:
    """The column of classes, if one has a usual name."""
    named = (name for name in LABEL_NAMES if name in contents.columns)
    return next((name for name in named if _holds_classes(contents.columns[name])), None)


def _holds_classes(column: Any) -> bool:
    is_whole = isinstance(column, np.ndarray) and column.dtype.kind in "biu"
    return is_whole and column.shape[1:] in ((), (1,))


def _class_name(contents: Contents, label: str, value: Any) -> str:
    names = contents.classes.get(label, ())
    return names[int(value)] if 0 <= value < len(names) else str(value)


def summary(contents: Contents, label: str | None = None) -> dict[str, Any]:
    sizes = contents.sizes
    least, low, median, high, most = np.percentile(sizes, [0, 25, 50, 75, 100]).tolist()
    label = label or _find_label(contents)
    return {
        "num_clients": len(sizes),
        "num_examples": num_rows(contents.columns),
        "columns": {name: describe(column) for name, column in contents.columns.items()},
        "sizes": {
            "min": int(least),
            "lower_quartile": low,
            "median": median,
            "upper_quartile": high,
            "max": int(most),
            "mean": float(sizes.mean()),
            "std": float(sizes.std()),
            "empty_clients": int(np.sum(sizes == 0)),
        },
        "labels": _labels(contents, label) if label and sizes.any() else None,
    }


def _labels(contents: Contents, label: str) -> dict[str, Any] | None:
    column = contents.columns[label]
    if not _holds_classes(column):
        return None
    values, classes, totals = np.unique(column[:].ravel(), return_inverse=True, return_counts=True)
    if len(values) > _MAX_CLASSES:
        return None
    sizes = contents.sizes[contents.sizes > 0]
    # Only the pairs that occur: a table of all clients by all classes could be huge.
    owners = np.repeat(np.arange(len(sizes)), sizes)
    pairs, counts = np.unique(owners * len(values) + classes, return_counts=True)
    owner, kind = np.divmod(pairs, len(values))
    excess = np.maximum(counts / sizes[owner] - totals[kind] / totals.sum(), 0)
    names = [_class_name(contents, label, value) for value in values.tolist()]
    return {
        "column": label,
        "num_classes": len(values),
        "counts": dict(zip(names, totals.tolist(), strict=True)),
        "classes_per_client": len(pairs) / len(sizes),
        # The total variation distance of a client's labels from the pooled ones, on average.
        "skew": float(excess.sum() / len(sizes)),
    }


def facts(report: dict[str, Any]) -> dict[str, str]:
    """A summary in words, by heading."""
    sizes, labels = report["sizes"], report["labels"]
    empty = f" ({sizes['empty_clients']:,} with no examples)" if sizes["empty_clients"] else ""
    lines = {
        "Clients": f"{report['num_clients']:,}{empty}",
        "Examples": f"{report['num_examples']:,}",
        "Sizes": (
            f"{sizes['min']:,} to {sizes['max']:,}; median {sizes['median']:,.10g}, "
            f"middle half {sizes['lower_quartile']:,.10g} to {sizes['upper_quartile']:,.10g}"
        ),
        "Columns": listing([f"{name}: {kind}" for name, kind in report["columns"].items()], 20),
    }
    if labels is not None:
        total = report["num_examples"]
        shares = [f"{name} ({n / total:.0%})" for name, n in labels["counts"].items()]
        lines["Classes"] = f"{labels['num_classes']} in {labels['column']}: {listing(shares, 10)}"
        lines["Label skew"] = (
            f"{labels['skew']:.2f} (0 is the pooled mix, 1 shares nothing with it); "
            f"{labels['classes_per_client']:.1f} classes a client"
        )
    return {heading: printable(text) for heading, text in lines.items()}


def listing(items: list[str], most: int) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def as_html(contents: Contents) -> str:
    lines = facts(summary(contents))
    lines["Ids"] = ", ".join(map(repr, contents.client_ids[:5].tolist()))
    lines["Ids"] += ", ..." * (len(contents.client_ids) > 5)
    if contents.feature_names:
        lines["Features"] = printable(listing(list(contents.feature_names), 20))
    cells = {heading: html.escape(text) for heading, text in lines.items()}
    if len(contents.sizes) > 1:
        cells["Sizes"] += f"<br/>{_size_profile(contents.sizes)}"
    style = 'style="text-align:left;vertical-align:top;padding-right:1em"'
    rows = "".join(f"<tr><th {style}>{h}</th><td {style}>{c}</td></tr>" for h, c in cells.items())
    return f"<div><strong>FederatedDataset</strong><table>{rows}</table></div>"


def _size_profile(sizes: np.ndarray) -> str:
    """Bars for the clients, or for evenly spaced ranks of them, from the largest down."""
    ranks = np.linspace(len(sizes) - 1, 0, min(len(sizes), _BARS)).round().astype(int)
    heights = np.sort(sizes)[ranks] * _HEIGHT / max(sizes.max(), 1)
    step = min(_BARS * _BAR_WIDTH // len(ranks), 4 * _BAR_WIDTH)
    bars = "".join(
        f'<rect x="{i * step}" y="{_HEIGHT - h:.1f}" width="{step - 1}" height="{h:.1f}"/>'
        for i, h in enumerate(heights)
    )
    return (
        f'<svg width="{step * len(ranks)}" height="{_HEIGHT}" fill="#4c78a8" role="img">'
        f"<title>Client sizes, from the largest to the smallest</title>{bars}</svg>"
    )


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
    names = [_literal(str(id)) for id in ids] if len(ids) <= _MAX_TICKS else []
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
    label = label or _find_label(contents)
    if label is None or not _holds_classes(contents.columns.get(label)):
        options = [name for name, column in contents.columns.items() if _holds_classes(column)]
        raise ValueError(f"`label` must name a column with one class a row: one of {options}.")
    owners = np.flatnonzero(contents.sizes)
    if not len(owners):
        raise ValueError("The data set has no examples to plot.")
    count = min(len(owners), check_integer("max_clients", max_clients, 1))
    shown = owners[np.linspace(0, len(owners) - 1, count).round().astype(int)]
    values, shares = _shares(contents, label, shown)
    # Similar clients side by side: by their most common class, and then by its share.
    order = np.lexsort((-shares.max(axis=1), shares.argmax(axis=1)))
    names = [_literal(_class_name(contents, label, value)) for value in values.tolist()]

    ax = _axes(ax)
    draw = _stacked_bars if len(names) <= _MAX_COLOURS else _heat_map
    draw(ax, shares[order], names, _literal(label))
    _name_clients(ax, contents.client_ids[shown[order]])
    part = f"{count} of {len(contents.sizes):,}" if count < len(contents.sizes) else count
    ax.set(xlabel="Clients, by their most common class", xlim=(-0.5, count - 0.5))
    ax.set_title(f"Label mix of {part} client{'s' * (len(contents.sizes) != 1)}")
    return ax


def _shares(contents: Contents, label: str, shown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sizes = contents.sizes[shown]
    labels = contents.columns[label][:][rows_of(np.cumsum(contents.sizes)[shown] - sizes, sizes)]
    values, classes = np.unique(labels.ravel(), return_inverse=True)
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
        names[::-1],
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
    ax.set_yticks(ticks, [names[i] for i in ticks])
    ax.set_ylabel(f"Class in {label}")
    ax.figure.colorbar(image, ax=ax, label="Share of a client's examples")


def _literal(text: str) -> str:
    """Matplotlib reads what is between dollar signs as a formula."""
    return printable(text).replace("$", r"\$")


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    return require("matplotlib.pyplot", "plot").subplots(figsize=(7, 3.6), layout="constrained")[1]
