"""Lists what is public. Run it to rewrite tests/public_surface.txt."""

import argparse
import contextlib
import importlib
import inspect
import pathlib
from unittest import mock

from fedjax_core.learning.__main__ import main

ROOT = pathlib.Path(__file__).parent.parent
PINNED = ROOT / "tests" / "public_surface.txt"

PACKAGES = [
    "fedjax_core",
    "fedjax_core.aggregators",
    "fedjax_core.aggregators.attacks",
    "fedjax_core.aggregators.privacy",
    "fedjax_core.aggregators.testing",
    "fedjax_core.learning",
    "fedjax_core.learning.data",
    "fedjax_core.learning.models",
]
# Functions return these, and their constructors are not for users.
RESULTS = {
    "ClientMetrics",
    "Comparison",
    "Computation",
    "FederatedDataset",
    "History",
    "LearningProcess",
    "Personalization",
    "Run",
    "Sweep",
    "Trained",
    "Value",
}
PROTOCOLS = {"__call__", "__enter__", "__getitem__", "__iter__", "__len__"}


class Verbatim(str):
    __repr__ = str.__str__


def is_literal(value):
    if isinstance(value, tuple):
        return all(map(is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def signature(function):
    """Without annotations or addresses, so that every version of Python gives the same text."""

    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty and not is_literal(default):
            default = Verbatim("...")
        return parameter.replace(annotation=parameter.empty, default=default)

    if not callable(function) or getattr(function, "__name__", None) in RESULTS:
        return ""
    parameters = inspect.signature(function).parameters.values()
    public = [plain(p) for p in parameters if p.name != "self" and not p.name.startswith("_")]
    return str(inspect.Signature(public))


def members(cls):
    """Public methods and attributes, with those that come from this library's base classes."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("fedjax_core")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(names):
        if name in PROTOCOLS or not name.startswith("_"):
            member = getattr(cls, name, None)
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            is_field = name in getattr(cls, "__dataclass_fields__", ())
            yield name + (signature(member) if is_method and not is_field else "")


def exported(package):
    module = importlib.import_module(package)
    named = ((name, getattr(module, name)) for name in sorted(module.__all__))
    for name, thing in named:
        if not inspect.ismodule(thing):
            yield name, thing
        elif f"{package}.{name}" not in PACKAGES:
            raise LookupError(f"Add {package}.{name} to PACKAGES.")


def flags(parser):
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                yield from flags(command)
        elif action.dest != "help":
            choices = action.choices and list(action.choices)
            details = {"nargs": action.nargs, "choices": choices, "default": action.default}
            shown = (
                f" {k}={v!r}" for k, v in details.items() if v not in (None, argparse.SUPPRESS)
            )
            yield f"{parser.prog} {' '.join(action.option_strings) or action.dest}{''.join(shown)}"


def command_line():
    """The parser that `main` builds."""
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse_args, contextlib.suppress(SystemExit):
        main([])
    return parse_args.call_args.args[0]


def pinned_text():
    lines = []
    for package in PACKAGES:
        for name, thing in exported(package):
            lines.append(f"{package}.{name}{signature(thing)}")
            if inspect.isclass(thing):
                lines += [f"{package}.{name}.{member}" for member in members(thing)]
    return "\n".join([*lines, *sorted(flags(command_line()))]) + "\n"


if __name__ == "__main__":
    PINNED.write_text(pinned_text(), "utf-8")
