"""Tells in sentences how the records of two runs differ."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ._evidence import Evidence

Json = dict[str, Any]

_NUMBER = re.compile(r"(?<![\w.])-?\d+\.?\d*(?:e[+-]?\d+)?")


class Changes(NamedTuple):
    """How a call differs from a saved run.

    Attributes:
      training: Rounds would go differently.
      layout: The saved state has other arrays than this process needs.
      initial: The initial state has other values.
      evaluation: The same state would be evaluated differently.
    """

    training: list[str]
    layout: list[str]
    initial: list[str]
    evaluation: list[str]

    @property
    def all(self) -> list[str]:
        return [text for texts in self for text in texts]


def recorded_changes(saved: Json, now: Json) -> Changes:
    """All that can be told without running a round."""
    training = list(_setting_changes(saved, now))
    if layout := leaf_differences(saved["state"], now["state"]):
        more = f" ({len(layout) - 3} more arrays differ)" if len(layout) > 3 else ""
        layout = [f"the model or the algorithm has another state: {'; '.join(layout[:3])}{more}"]
    # Other data, cohorts or arrays give another program too, which needs no second sentence.
    if not (training or layout):
        training += _round_changes(saved, now)
    if (training or layout) and saved["aggregator"] != now["aggregator"]:
        training.insert(0, _was("the aggregator", saved["aggregator"], now["aggregator"]))
    has_same_start = not layout and saved["settings"].get("seed") == now["settings"].get("seed")
    initial = list(_initial_changes(saved, now)) if has_same_start else []
    return Changes(training, layout, initial[:3], list(_evaluation_changes(saved, now)))


def leaf_differences(saved: dict[str, str], now: dict[str, str]) -> list[str]:
    """Compares two results of `describe_leaves`."""
    differences = [
        _was(f"`{path}`", saved.get(path, "absent"), now.get(path, "absent"))
        for path in saved | now
        if saved.get(path) != now.get(path)
    ]
    if not differences and list(saved) != list(now):
        return ["the arrays are in another order"]
    return differences


def upgrades(saved: Json, now: Json) -> str:
    """The libraries whose versions differ, or nothing."""
    return "; ".join(
        f"{name} {version}, now {now['versions'][name]}"
        for name, version in saved["versions"].items()
        if now["versions"].get(name, version) != version
    )


def is_version_1(record: Json) -> bool:
    """Such a record has no parts, and holds only a sketch of the initial state."""
    return "parts" not in record


def agree(saved: Evidence | None, now: Evidence | None) -> bool:
    old, new = saved or {}, now or {}
    return any(old.get(x) is not None and old[x] == new.get(x) for x in ("digest", "text"))


def _setting_changes(saved: Json, now: Json) -> Iterator[str]:
    for name in saved["settings"] | now["settings"]:
        if (old := saved["settings"].get(name)) != (new := now["settings"].get(name)):
            yield _was(f"`{name}`", repr(old), repr(new))
    if saved["train"] != now["train"]:
        yield _was("the training data set", saved["train"], now["train"])


def _initial_changes(saved: Json, now: Json) -> Iterator[str]:
    if is_version_1(saved):
        return
    # One program may draw weights that differ in their last bit on another machine.
    if agree(saved["initialize"], now["initialize"]) and not now["initialize"]["calls_python"]:
        return
    for path, old in saved["initial"].items():
        # A process's own keys follow from the seed, or are fresh entropy in each call.
        is_own_key = saved["initialize"] and now["initialize"] and "key" in now["state"][path]
        if old != (new := now["initial"][path]) and not is_own_key:
            subject = f"the initial value of `{path}`"
            yield f"{subject} differs" if old.startswith("sha256") else _was(subject, old, new)


def _evaluation_changes(saved: Json, now: Json) -> Iterator[str]:
    """An evaluation may be added or left out, but one name must keep its meaning."""
    earlier = saved.get("evaluations", {})
    if "eval_data" in saved:  # In version 1, whose digest no later release can reproduce.
        earlier = {"": {"data": saved["eval_data"]}}
    for name, new in now["evaluations"].items():
        old, label = earlier.get(name, new), f" `{name}`" * bool(name)
        if old["data"] != new["data"]:
            yield _was(f"the evaluation data set{label}", old["data"], new["data"])
        elif old.get("model") and not agree(old["model"], new["model"]):
            yield f"the evaluation{label} computes something else: the model's code has changed"


def _round_changes(saved: Json, now: Json) -> list[str]:
    """An equal digest settles it. After an upgrade, so do equal parts."""
    if agree(saved["round"], now["round"]):
        return []
    versions = upgrades(saved, now)
    old, new = [saved["round"]], [now["round"]]
    if is_version_1(saved):
        causes = list(_version_1_causes(saved, now))
        old = new = []
    elif saved["parts"] is None or now["parts"] is None:
        causes = ["the process states no settings, so what has changed cannot be told"]
    else:
        before, after = saved["parts"], now["parts"]
        changed = [name for name in before | after if not agree(before.get(name), after.get(name))]
        causes = [_cause(name, before.get(name), after.get(name)) for name in changed]
        if changed:
            old, new = ([side.get(name, {}) for name in changed] for side in (before, after))
    if versions and not causes:
        return []
    return [
        f"a round computes something else: {'; '.join(causes[:4]) or 'its code has changed'}."
        + _constants(_numbers(old), _numbers(new))
        + f" Versions differ too: {versions}." * bool(versions)
    ]


def _cause(name: str, old: Evidence | None, new: Evidence | None) -> str:
    """A part that is absent was stated as `None`."""
    if any(x is not None and not (x.get("digest") or x.get("text")) for x in (old, new)):
        return f"`{name}` cannot be compared"
    if not any("digest" in x for x in (old or {}, new or {})):
        return _was(f"`{name}`", *((x or {}).get("text") for x in (old, new)))
    return "the model's code has changed" if name == "model" else f"`{name}` has changed"


def _version_1_causes(saved: Json, now: Json) -> Iterator[str]:
    """It holds the aggregator's `repr`, and the round's constants, with the optimizers' own."""
    old, new = (Counter(map(float, _NUMBER.findall(x["aggregator"]))) for x in (saved, now))
    if old - new and new - old:
        yield "the aggregator has other settings"
    known = {*map(float, saved["round"]["numbers"]), 0, 1, -1}
    for name, part in (now["parts"] or {}).items():
        unknown = [x for x in part.get("numbers", ()) if float(x) not in known and x != "nan"]
        if unknown and name.endswith("optimizer"):
            yield f"`{name}` has the new constant {unknown[0]}"


def _numbers(parts: Iterable[Evidence]) -> set[str]:
    return {number for part in parts for number in part.get("numbers", ())}


def _constants(old: set[str], new: set[str]) -> str:
    """Only a hint at what has changed, such as a rate."""
    return "".join(
        f" Constants that are {side}: {', '.join(sorted(found)[:8])}{', ...' * (len(found) > 8)}."
        for side, found in (("gone", old - new), ("new", new - old))
        if found
    )


def _was(subject: str, old: Any, new: Any) -> str:
    return f"{subject} was {old}, and is now {new}"
