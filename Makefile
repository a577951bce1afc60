# uv selects the interpreter that .python-version names, and downloads it if necessary.
# Where uv is not installed, pip installs it into .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)
BIN := .venv/bin
# One single-threaded worker for each core.
PYTEST := pytest --numprocesses=logical --maxprocesses=4 --dist=worksteal
LATEST_PYTHON := 3.15
LATEST_VENV := .venv-$(LATEST_PYTHON)

.PHONY: demo test test-latest-python check

demo: .venv/installed
	$(BIN)/partita demo

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST)

# Installs the built package without `omics`, whose libraries have no wheels for this version.
test-latest-python: | $(UV)
	$(UV) venv --quiet --clear --python $(LATEST_PYTHON) $(LATEST_VENV)
	$(UV) pip install --quiet --python $(LATEST_VENV) --reinstall-package partita ".[images]" --group dev
	OMP_NUM_THREADS=1 $(LATEST_VENV)/bin/$(PYTEST) tests/test_command.py tests/test_format.py

check: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv

.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv

.venv/installed: pyproject.toml .venv/pyvenv.cfg | $(UV)
	$(UV) pip install --quiet --python .venv --editable .
	touch $@

.venv/installed-dev: pyproject.toml .venv/pyvenv.cfg | $(UV)
	$(UV) pip install --quiet --python .venv --editable ".[images,inception,omics]" --group dev
	touch $@
