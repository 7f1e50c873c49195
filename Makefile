PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n auto --dist worksteal $(PYTEST_FLAGS)
# pip compiles no bytecode for an editable install.
INSTALL := $(BIN)/python -m compileall -q reference accel harness && $(BIN)/pip install -q --editable
BENCH := $(BIN)/pytest -q benchmarks --benchmark-columns=median,iqr,rounds $(PYTEST_FLAGS)
BASELINE_CHECK := $(BIN)/twinfer check zoo:mobilenet_v2

# The tests start many processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE
# The benchmarks import ONNX Runtime themselves, and it would send usage statistics.
export ORT_DISABLE_TELEMETRY = 1

.PHONY: demo test test-full coverage damage conformance bench endurance bench-gpu check-gpu verdicts drivers check-arm baseline regressions lint wheel picture clean

demo: .venv/.base
	$(BIN)/twinfer check zoo:mobilenet_v2
	$(BIN)/twinfer bench zoo:mobilenet_v2 --rounds 3

test: .venv/.test
	$(PYTEST) -m "not full"

test-full: .venv/.full
	$(PYTEST) -m full

coverage: .venv/.full
	$(PYTEST) --cov --cov-fail-under=90

damage: .venv/.test
	PYTHONPATH=tests $(BIN)/python -m damage

conformance: .venv/.base
	$(BIN)/python -m twinfer_harness.conformance --jobs $(JOBS)

bench: .venv/.bench
	$(BENCH) -k "not endurance and not scaling"

endurance: .venv/.test
	$(BENCH) -k "endurance or scaling"

bench-gpu: .venv/.bench
	PYTHONPATH=tests $(BIN)/python benchmarks/gpu_table.py

check-gpu: .venv/.test
	PYTHONPATH=tests $(BIN)/python benchmarks/gpu_checks.py

verdicts: .venv/.test
	PYTHONPATH=tests $(BIN)/python benchmarks/verdicts.py

drivers: .venv/.test
	PYTHONPATH=tests $(BIN)/python ci/drivers.py --jobs $(JOBS) $(DRIVERS_FLAGS)

check-arm: .venv/.test
	PYTHONPATH=tests $(BIN)/python ci/check_arm.py --jobs $(JOBS)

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

wheel:
	PYTHON=$(PYTHON) bash ci/install.sh

picture: .venv/.base
	$(BIN)/python -m pip install --quiet ./examples/toy_backend
	$(BIN)/python docs/make_picture.py
	$(BIN)/python -m pip uninstall --quiet --yes toy-backend

clean:
	rm -rf .venv .drivers .benchmarks .coverage* .hypothesis .*_cache

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.test: pyproject.toml | $(BIN)/python
	$(INSTALL) ".[test]"
	touch $@ .venv/.base

.venv/.full: pyproject.toml | $(BIN)/python
	$(INSTALL) ".[test,openvino]"
	touch $@ .venv/.test .venv/.base

.venv/.bench: pyproject.toml | $(BIN)/python
	$(INSTALL) ".[bench]"
	touch $@ .venv/.test .venv/.base

.venv/.lint: pyproject.toml | $(BIN)/python
	$(INSTALL) ".[test,lint]"
	touch $@ .venv/.test .venv/.base
