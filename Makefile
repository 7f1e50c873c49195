PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n auto $(PYTEST_FLAGS)
BASELINE_CHECK := $(BIN)/twinfer check zoo:mobilenet_v2

.PHONY: demo test test-full conformance bench baseline regressions lint clean

demo: .venv/.base
	$(BIN)/twinfer check zoo:mobilenet_v2
	$(BIN)/twinfer bench zoo:mobilenet_v2 --rounds 3

test: .venv/.test
	$(PYTEST) -m "not full"

test-full: .venv/.test
	$(PYTEST) -m full

conformance: .venv/.base
	$(BIN)/python -m twinfer_harness.conformance --jobs $(JOBS)

bench: .venv/.test
	$(BIN)/pytest -q benchmarks --benchmark-columns=median,iqr,rounds $(PYTEST_FLAGS)

baseline: .venv/.base
	$(BASELINE_CHECK) --device cpu --save-baseline ci/baseline.json
	$(BASELINE_CHECK) --device emulated --save-baseline ci/baseline.json

regressions: .venv/.base
	$(BASELINE_CHECK) --device cpu --baseline ci/baseline.json
	$(BASELINE_CHECK) --device emulated --baseline ci/baseline.json

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv .benchmarks .coverage* .hypothesis .*_cache

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	touch $@ .venv/.base

.venv/.lint: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[test,lint]"
	touch $@ .venv/.test .venv/.base
