"""Every call and command that a release accepted still fits."""

import pathlib
import re

import public_surface
import pytest

RELEASES = sorted(pathlib.Path(__file__).parent.glob("*/public_surface.txt"))


def by_name(text):
    """From each name or flag to the rest of its line."""
    pattern = r"^(fedjax-core(?: \w+)? \S+|[^(\n]+)(.*)$"
    return dict(re.findall(pattern, text, re.M))


def parameters(signature):
    """Those that can be given by position, and the keywords. A default keeps its text."""
    items = re.findall(r"(?:\([^()]*\)|[^,()\s])+", signature[1:-1])
    split = next((i for i, item in enumerate(items) if item.startswith("*")), len(items))
    return items[:split], [item for item in items[split:] if item != "*"]


def still_fits(old, new):
    if not old.startswith("("):
        return set(re.findall(r"[\w.\-]+", old)) <= set(re.findall(r"[\w.\-]+", new))
    (old_first, old_named), (new_first, new_named) = parameters(old), parameters(new)
    kept = [*zip(old_first, new_first, strict=False)]
    kept += [(a, b) for a in old_named for b in new_named if a.split("=")[0] == b.split("=")[0]]
    added = {*new_first, *new_named} - {b for _, b in kept}
    return (
        len(kept) == len(old_first) + len(old_named)
        and all(a in (b, b.split("=")[0]) for a, b in kept)
        and all("=" in item or item.startswith("*") for item in added)
    )


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("(a, b=(1, 2), *, c=1)", True),
        ("(a=0, b=(1, 2), d=0, *, e=None, c=1)", True),
        ("(a, b=(1, 3), *, c=1)", False),
        ("(a, d=0, b=(1, 2), *, c=1)", False),
        ("(a, b=(1, 2))", False),
        ("(a, b=(1, 2), *, c=1, needed)", False),
    ],
)
def test_a_signature_may_only_gain_options(new, fits):
    assert still_fits("(a, b=(1, 2), *, c=1)", new) == fits


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.parent.name)
def test_released_names_signatures_and_flags_still_fit(release):
    now = by_name(public_surface.pinned_text())
    broken = {
        name: (old, now.get(name))
        for name, old in by_name(release.read_text("utf-8")).items()
        if name not in now or not still_fits(old, now[name])
    }
    assert not broken
