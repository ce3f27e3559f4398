import itertools
import pathlib
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

ROOT = pathlib.Path(__file__).parent.parent
PACKAGES = {
    "fedjax_core": "fedjax_core",
    "aggregators": "fedjax_core/aggregators",
    "learning": "fedjax_core/learning",
}


def test_the_wheel_holds_every_source_file_under_one_name(tmp_path):
    def unwanted(folder, names):
        # A clone on Windows has no symbolic links, so the build must not need them.
        return [n for n in names if n == "__pycache__" or pathlib.Path(folder, n).is_symlink()]

    expected = set()
    for folder, installed in PACKAGES.items():
        copy = shutil.copytree(ROOT / folder, tmp_path / folder, ignore=unwanted)
        files = (path.relative_to(copy) for path in copy.rglob("*") if path.is_file())
        expected |= {f"{installed}/{path.as_posix()}" for path in files}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    command = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    (wheel,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_a_checkout_without_symbolic_links_imports(tmp_path):
    for folder in PACKAGES:
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    for name in ("aggregators", "learning"):
        # Git for Windows writes a link as a file that holds its target.
        (link := tmp_path / "fedjax_core" / name).unlink()
        link.write_text(f"../{name}")
    command = [sys.executable, "-c", "from fedjax_core import learning; print(learning.__file__)"]

    found = subprocess.check_output(command, cwd=tmp_path, text=True)

    assert (tmp_path / "learning" / "__init__.py").samefile(found.strip())


def test_the_pinned_versions_name_no_registry_and_the_package_has_lower_bounds_only():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    required = itertools.chain(project["dependencies"], *project["optional-dependencies"].values())
    constraints = (ROOT / "constraints.txt").read_text("utf-8")
    pinned = {line.partition("==")[0] for line in constraints.splitlines()}

    assert "://" not in constraints
    for requirement in required:
        name, _, bound = requirement.lower().partition(">=")
        assert name.startswith("fedjax-core[") or name in pinned, requirement
        assert re.fullmatch(r"[\d.]*", bound), requirement
