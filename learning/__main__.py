"""The `fedjax-core` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from jax.errors import JaxRuntimeError

from ._commands import _compare, _inspect, _sweep, _train
from ._commands._launch import add_host_flags, launch

_PROGRAM = "fedjax-core"
_COMMANDS = {"train": _train, "sweep": _sweep, "compare": _compare, "inspect": _inspect}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{_PROGRAM}: error: {message}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    # An abbreviated flag that works today could become ambiguous when another is added.
    parser = _Parser(_PROGRAM, description="A federated learning simulator.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=version("fedjax-core"))
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.HELP, description=module.HELP, allow_abbrev=False
        )
        module.add_flags(command)
        command.set_defaults(run=module.run)
    add_host_flags(commands.choices["train"])
    settings = parser.parse_args(arguments)
    run = vars(settings).pop("run", None)
    if run is None:
        parser.error(f"name a command: {', '.join(_COMMANDS)}")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where, **more: _say("warning", message)
        try:
            launch(settings)
            run(settings)
        except (ValueError, TypeError, OSError, ImportError, MemoryError, JaxRuntimeError) as error:
            _say("error", error)
            return 1
        except KeyboardInterrupt:
            _say("error", "interrupted")
            return 130
    return 0


def _say(kind: str, message: object) -> None:
    print(f"{_PROGRAM}: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
