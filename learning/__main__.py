"""The `fedjax-core` command: its parser, its exit status, and how it sets up JAX."""

import argparse
import ipaddress
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

import jax
from jax.errors import JaxRuntimeError

import fedjax_core as fc
from fedjax_core._util._text import printable

from ._commands import _compare, _config, _data, _predict, _sweep, _train
from ._commands._flags import count, integer

_PROGRAM = "fedjax-core"
# A command's docstring is its help.
_COMMANDS = {
    "train": (_train.add_flags, _train.train),
    "predict": (_predict.add_flags, _predict.predict),
    "sweep": (_sweep.add_flags, _sweep.sweep),
    "compare": (_compare.add_flags, _compare.compare),
    "inspect": (_data.add_inspect_flags, _data.inspect),
}
_HEARTBEAT_SECONDS, _JOIN_SECONDS = 30, 300
_BIND_ADDRESS = "JAX_COORDINATOR_BIND_ADDRESS"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _say("error", message)
        self.exit(2)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    parser, commands = _parser()
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    settings = parser.parse_args(arguments)
    if (path := vars(settings).pop("config", None)) is not None:
        settings = _with_config(path, commands, *arguments)
    # These say how to run, and are no part of a run's settings.
    run = vars(settings).pop("run", None)
    hosts = [vars(settings).pop(x, None) for x in ("coordinator", "num_processes", "process_id")]
    if run is None:
        parser.error(f"name a command: {', '.join(_COMMANDS)}")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where, **more: _say("warning", message)
        try:
            if jax.config.values["jax_num_cpu_devices"] < 1:  # JAX_NUM_CPU_DEVICES has not chosen.
                fc.use_cpu_cores()
            if hosts == [None] * 3:
                fc.use_compilation_cache()
            else:
                _join_hosts(*hosts)
            run(settings)
        except (ValueError, TypeError, OSError, ImportError, MemoryError, JaxRuntimeError) as error:
            _say("error", str(error).replace("`allow_changes=True`", "--allow-changes"))
            return 1
        except KeyboardInterrupt:
            _say("error", "interrupted")
            return 130
    return 0


def _with_config(
    path: Path, commands: Mapping[str, argparse.ArgumentParser], name: str, *arguments: str
) -> argparse.Namespace:
    """The file's values go through the parser, so that they are checked as flags are."""
    command = commands[name]
    try:
        values = _config.read(path)
        flags = _config.as_flags(values, command, commands["train"], list(arguments))
        command.exit_on_error = False
        from_file = command.parse_args(flags)
    except (ValueError, OSError, argparse.ArgumentError) as error:
        command.error(f"--config {path}: {error}")
    for reference in _config.code_in(from_file):
        _say("warning", f"{path} names `{reference}`. That is Python code, which is run now.")
    settings = command.parse_args([*flags, *arguments])
    del settings.config
    if name == "train" and _config.is_of_run(values):
        settings.repeated = values
    return settings


def _parser() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    """The program's parser, and that of each command."""
    # An abbreviated flag that works today could become ambiguous when another is added.
    parser = _Parser(_PROGRAM, description="A federated learning simulator.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=version("fedjax-core"))
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, (add_flags, run) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=run.__doc__,
            description=run.__doc__,
            allow_abbrev=False,
            formatter_class=argparse.MetavarTypeHelpFormatter,
        )
        if name in ("train", "sweep", "compare"):
            _config.add_flag(command)
        add_flags(command)
        command.set_defaults(run=run)
    text = "Run the same command once in each process. By default there is only one process."
    flag = commands.choices["train"].add_argument_group("several hosts", text).add_argument
    flag(
        "--coordinator",
        type=str,
        metavar="HOST:PORT",
        help="the address at which process 0 listens",
    )
    flag("--num-processes", type=count(10**5), help="how many there are, at most 100,000")
    flag("--process-id", type=integer(), help="the number of this process, counted from 0")
    return parser, commands.choices


def _say(kind: str, message: object) -> None:
    print(f"{_PROGRAM}: {kind}: {printable(' '.join(str(message).split()))}", file=sys.stderr)


def _join_hosts(coordinator: str | None, processes: int | None, index: int | None) -> None:
    if coordinator is None or processes is None or index is None:
        raise ValueError("--coordinator, --num-processes and --process-id go together.")
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise ValueError(f"--coordinator must be HOST:PORT, but got {coordinator!r}.")
    if index >= processes:
        raise ValueError(f"--process-id is {index}, but the {processes} processes count from 0.")
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        coordinator,
        processes,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=_bind_address(host, port) if index == 0 else None,
        initialization_timeout=_JOIN_SECONDS,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=_HEARTBEAT_SECONDS,
    )


def _bind_address(host: str, port: str) -> str:
    """Where process 0 listens: as narrowly as is sure to let the others connect."""
    if chosen := os.environ.get(_BIND_ADDRESS):
        return chosen
    if host.lower() == "localhost":
        return f"127.0.0.1:{port}"
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        # Many systems resolve their own name to a loopback address, which no other host can reach.
        warnings.warn(
            f"--coordinator gives a name, so process 0 listens on every interface. To listen on "
            f"one, give its IP address, or set {_BIND_ADDRESS}.",
            stacklevel=1,
        )
        host = "[::]"
    return f"{host}:{port}"


if __name__ == "__main__":
    sys.exit(main())
