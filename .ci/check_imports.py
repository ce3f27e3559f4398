"""Checks that imports run one way, and that packages use only each other's public names."""

import ast
import importlib.util
import pathlib
import sys
from collections.abc import Iterator

# Each may import those before it.
LAYERS = {
    "fedjax_core": "fedjax_core",
    "aggregators": "fedjax_core.aggregators",
    "learning": "fedjax_core.learning",
}
SHARED = ("fedjax_core._util", "fedjax_core._xla")
BANNED = ("aggregators", "learning", "pickle", "jax._src")


def is_within(name: str, package: str) -> bool:
    return f"{name}.".startswith(f"{package}.")


def layer_of(name: str) -> int | None:
    ranks = (rank for rank, package in enumerate(LAYERS.values()) if is_within(name, package))
    return max(ranks, default=None)


def imports(path: pathlib.Path, package: str) -> Iterator[tuple[int, str, bool]]:
    """Each import's line, its full name, and whether it is written relatively."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{a.name}", node.level > 0) for a in node.names)


def problem_with(name: str, is_relative: bool, own: int) -> str | None:
    layer = layer_of(name)
    if any(is_within(name, banned) for banned in BANNED):
        return "is banned"
    if layer is None:
        return None
    if layer > own:
        return "runs the wrong way: learning -> aggregators -> fedjax_core"
    if is_relative != (layer == own):
        return "must be relative within a package, and absolute between packages"
    is_shared = any(is_within(name, package) for package in SHARED)
    return (
        "is private to another package" if layer < own and "._" in name and not is_shared else None
    )


def main() -> int:
    root, failures = pathlib.Path(__file__).parent.parent, 0
    for own, (folder, installed) in enumerate(LAYERS.items()):
        for path in sorted((root / folder).rglob("*.py")):
            package = ".".join([installed, *path.parent.relative_to(root / folder).parts])
            if layer_of(package) != own:  # Reached through a symbolic link.
                continue
            for line, name, is_relative in imports(path, package):
                if problem := problem_with(name, is_relative, own):
                    print(f"{path.relative_to(root)}:{line}: the import of {name} {problem}")
                    failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
