PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt $(PIPFLAGS)

.PHONY: demo docs test install lint pytest

demo: .venv/.installed
	$(BIN)/privarena run -m experiment=demo
	$(BIN)/privarena run -m experiment=grain_demo

docs: .venv/.installed
	$(INSTALL) --editable '.[docs]'
	$(BIN)/mkdocs build --strict

test: .venv/.installed-dev
	$(MAKE) --no-print-directory --jobs=2 lint pytest

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check --quiet
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/.installed-dev
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= PYTHONPATH="$(CURDIR)/tests/startup" $(BIN)/pytest -q -n 2 --dist loadgroup

install: .venv/.installed-dev

# torch goes first and alone, so that no other package chooses its build.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable '.[graph]'
	touch $@

.venv/.installed-dev: .venv/.installed
	$(INSTALL) --editable '.[dev]'
	touch $@
