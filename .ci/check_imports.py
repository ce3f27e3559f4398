"""Checks that imports run one way and in no circle, and that insides stay inside."""

import ast
import graphlib
import importlib.util
import pathlib
import sys
from collections import defaultdict
from collections.abc import Iterator

ROOT = pathlib.Path(__file__).parent.parent
# Each may import those before it.
LAYERS = {
    "fedjax_core": "fedjax_core",
    "aggregators": "fedjax_core.aggregators",
    "learning": "fedjax_core.learning",
}
XLA = "fedjax_core._xla"
SHARED = ("fedjax_core._util", XLA)
BANNED = ("aggregators", "learning", "pickle", "jax._src")
JAX_INSIDES = ("jax.extend", "jax.interpreters")


def is_within(name: str, *packages: str) -> bool:
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def layer_of(name: str) -> int | None:
    ranks = (rank for rank, package in enumerate(LAYERS.values()) if is_within(name, package))
    return max(ranks, default=None)


def modules() -> Iterator[tuple[str, pathlib.Path]]:
    """Each source file under its full name, which for a package ends in `__init__`."""
    for rank, (folder, installed) in enumerate(LAYERS.items()):
        for path in sorted((ROOT / folder).rglob("*.py")):
            name = ".".join([installed, *path.relative_to(ROOT / folder).with_suffix("").parts])
            if layer_of(name) == rank:  # Otherwise it was reached through a symbolic link.
                yield name, path


def imports(path: pathlib.Path, package: str) -> Iterator[tuple[int, str, bool]]:
    """Each import's line, its full name, and whether it is written relatively."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{a.name}", node.level > 0) for a in node.names)


def problem_with(name: str, is_relative: bool, importer: str) -> str | None:
    layer, own = layer_of(name), layer_of(importer)
    if is_within(name, *BANNED):
        return "is banned"
    if is_within(name, *JAX_INSIDES) and not is_within(importer, XLA):
        return "belongs in fedjax_core/_xla"
    if layer is None:
        return None
    if layer > own:
        return "runs the wrong way: learning -> aggregators -> fedjax_core"
    if is_relative != (layer == own):
        return "must be relative within a package, and absolute between packages"
    is_private = "._" in name and not is_within(name, *SHARED)
    return "is private to another package" if layer < own and is_private else None


def module_of(name: str, known: dict[str, pathlib.Path]) -> str:
    """The file that an imported name comes from."""
    parent = name.rpartition(".")[0]
    return next(x for x in (name, f"{name}.__init__", parent, f"{parent}.__init__") if x in known)


def siblings(first: str, second: str) -> tuple[str, str]:
    """The files or folders that hold the two modules, in the deepest folder that holds both.

    A circle of files shows as a circle of such siblings too, so one search finds both kinds.
    """
    paths = first.split("."), second.split(".")
    depth = 1 + next(i for i, (a, b) in enumerate(zip(*paths, strict=False)) if a != b)
    return ".".join(paths[0][:depth]), ".".join(paths[1][:depth])


def problems() -> Iterator[str]:
    known, needs = dict(modules()), defaultdict(set)
    for module, path in known.items():
        for line, name, is_relative in imports(path, module.rpartition(".")[0]):
            if problem := problem_with(name, is_relative, module):
                yield f"{path.relative_to(ROOT)}:{line}: the import of {name} {problem}"
            elif layer_of(name) is not None:
                importer, imported = siblings(module, module_of(name, known))
                needs[importer].add(imported)
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        yield f"These import each other in a circle: {' -> '.join(reversed(error.args[1]))}"


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or 0)
