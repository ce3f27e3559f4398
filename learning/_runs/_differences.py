"""How a call of `simulate` differs from the run in a checkpoint."""

from collections.abc import Callable, Iterator

from ._old_identity import Identity
from ._leaves import are_close, leaf_differences

_SCALAR_TOLERANCE, _INITIAL_TOLERANCE = 1e-6, 1e-4
_STEP_TOLERANCE = 0.02  # A GPU multiplies matrices to three digits.


def compare(
    saved: Identity, now: Identity, take_first_step: Callable[[], list[float]]
) -> tuple[list[str], str | None]:
    """The differences, and a caveat if the programs could not be compared exactly."""
    differences = [*_given_differences(saved, now), *_state_differences(saved, now)]
    programs = [name for name in ("round", "evaluation") if name in saved and name in now]
    changed = [x for x in programs if saved[x]["digest"] != now[x]["digest"]]
    if differences:
        return differences, None

    def starts_alike() -> bool:
        return are_close(saved["first_step"], take_first_step(), _STEP_TOLERANCE)

    if not changed:
        if not now["round"]["calls_python"]:
            return [], None
        if not starts_alike():
            return ["a host callback computes something else in the first round"], None
        return [], "The code of its host callbacks cannot be compared, but the first round agrees."
    upgrades = {
        name: f"{name} {version}, now {now['versions'][name]}"
        for name, version in saved["versions"].items()
        if now["versions"].get(name, version) != version
    }
    numbers = [{x for name in changed for x in side[name]["numbers"]} for side in (saved, now)]
    lost, gained = numbers[0] - numbers[1], numbers[1] - numbers[0]
    constants = _describe_constants(lost, gained)
    aggregators = [*_aggregator_differences(saved, now)]
    if "fedjax-core" in upgrades:  # Our own code is full of counts and halves.
        lost, gained = ({x for x in side if float(x) * 4 % 1 > 0} for side in (lost, gained))
    is_same = bool(upgrades) and not (lost and gained)
    is_same = is_same and not (aggregators and saved["is_private"])
    if is_same and starts_alike():
        return [], (
            f"It was written under other versions ({'; '.join(upgrades.values())}), so its program "
            "cannot be compared exactly with this one. The data, the settings, the initial state "
            f"and the first round agree.{constants}"
        )
    what = "a round" if "round" in changed else "the evaluation"
    versions = f" Versions differ too: {'; '.join(upgrades.values())}." if upgrades else ""
    cause = "the model's code, an optimizer or a setting of the algorithm has changed"
    return [*aggregators, f"{what} computes something else: {cause}.{constants}{versions}"], None


def _describe_constants(lost: set[str], gained: set[str]) -> str:
    return "".join(
        f" Constants {side}: {', '.join(sorted(numbers)[:8])}{', ...' * (len(numbers) > 8)}."
        for side, numbers in (("that are gone", lost), ("that are new", gained))
        if numbers
    )


def _given_differences(saved: Identity, now: Identity) -> Iterator[str]:
    for name, old in saved["settings"].items():
        if old != (new := now["settings"][name]):
            yield f"`{name}` was {old!r}, and is now {new!r}"
    for name, words in (("train", "training data"), ("eval_data", "evaluation data")):
        if name in saved and name in now and saved[name] != now[name]:
            yield f"the {words} set was {saved[name]}, and is now {now[name]}"


def _state_differences(saved: Identity, now: Identity) -> Iterator[str]:
    if shapes := leaf_differences(saved["state"], now["state"]):
        more = f" ({len(shapes) - 3} more arrays differ)" if len(shapes) > 3 else ""
        yield f"the model or the algorithm has another state: {'; '.join(shapes[:3])}{more}"
        yield from _aggregator_differences(saved, now)
        return
    if saved["settings"]["seed"] != now["settings"]["seed"]:
        return
    for path, old in saved["initial"].items():
        new = now["initial"][path]
        if not are_close(old, new, _SCALAR_TOLERANCE if len(old) == 1 else _INITIAL_TOLERANCE):
            values = f"was {old[0]:.7g}, and is now {new[0]:.7g}" if len(old) == 1 else "differs"
            yield f"the initial value of `{path}` {values}"
            return


def _aggregator_differences(saved: Identity, now: Identity) -> Iterator[str]:
    """Only an explanation: one aggregator can be written in two ways."""
    if saved["aggregator"] != now["aggregator"]:
        yield f"the aggregator was {saved['aggregator']}, and is now {now['aggregator']}"
