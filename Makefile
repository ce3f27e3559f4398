PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist loadfile

.PHONY: demo test test-slow test-torch lint docs constraints

demo: $(VENV)/.has-library
	$(BIN)/fedjax-core train

test: $(VENV)/.has-test
	$(PYTEST) --ignore tests/pytorch -m "not slow"

test-slow: $(VENV)/.has-test
	$(PYTEST) --ignore tests/pytorch -m slow

# It downloads two small language models from Hugging Face.
test-torch: $(VENV)/.has-test-torch
	$(PYTEST) tests/pytorch

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python .ci/check_imports.py

# The manual as a site, in site/. Any warning, such as a broken link, fails the build.
docs: $(VENV)/.has-docs
	$(BIN)/python -m sphinx --quiet --fresh-env --fail-on-warning docs site

# It needs uv. Flax 0.12.12 imports a private name that JAX 0.12.2 no longer has.
constraints:
	printf "jax<0.12.2\ntorch==2.13.0\n" | uv pip compile pyproject.toml --quiet --all-extras --universal --upgrade \
		--python-version 3.11 --constraints - --no-annotate --output-file constraints.txt \
		--custom-compile-command "make constraints"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-library: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@
