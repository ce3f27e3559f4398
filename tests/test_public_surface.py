"""Users' programs depend on these names, arguments and flags, so none changes by accident."""

import public_surface
import pytest

FIX = "If the change is meant, and breaks no user's program, run: python tests/public_surface.py"


def test_names_signatures_and_flags_are_the_pinned_ones():
    pinned = public_surface.PINNED.read_text("utf-8").splitlines()
    assert public_surface.pinned_text().splitlines() == pinned, FIX


@pytest.mark.parametrize("package", public_surface.PACKAGES)
def test_the_api_reference_has_every_public_name(package):
    pages = [path.read_text("utf-8") for path in public_surface.ROOT.glob("docs/api/*.md")]
    assert any(f"automodule:: {package}\n" in page for page in pages)
    for name, thing in public_surface.exported(package):
        # Dataclasses and named tuples make up a docstring.
        assert thing.__doc__ and not thing.__doc__.startswith(f"{name}("), name
