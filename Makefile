PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/pip install --quiet --constraint constraints.txt --editable
ON_OLDEST = tests/test_packaging.py tests/checkpoints/test_formats.py tests/backends/tensorflow tests/test_real.py \
	tests/board tests/cli tests/config tests/core tests/reports tests/store/test_database.py \
	tests/daemon/scheduling/test_scheduling.py tests/daemon/actions/test_tensorboard.py \
	tests/evaluation/data/test_sources.py tests/checkpoints/logs/test_reading.py \
	$(addprefix tests/evaluation/test_,metrics.py tasks.py combinations.py)

.PHONY: demo test quick oldest lint bench soak

demo: .venv/core
	$(BIN)/orchestrator demo

test: .venv/everything
	$(BIN)/pytest -n 2 --dist loadfile --ignore tests/test_packaging.py

quick: .venv/everything
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

oldest: .venv/oldest/ready
	.venv/oldest/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder -k "not another_framework and not pytorch" $(ON_OLDEST)

lint: .venv/everything
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# OpenVINO is only a peer, and comes without the package that reports its use.
bench: .venv/everything
	$(BIN)/pip install --quiet --no-deps openvino==2026.5.1
	$(BIN)/python -m benchmarks.speed

soak: .venv/everything
	$(BIN)/python -m benchmarks.soak

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) .
	touch $@

.venv/everything: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) '.[keras2,text,dask,torch,transformers,sb3,orbax,s3,gcs,mlflow,dev]'
	touch $@ .venv/core

.venv/oldest/ready: pyproject.toml tests/oldest.py | $(BIN)/pip
	$(PYTHON) -m venv .venv/oldest
	$(PYTHON) tests/oldest.py > .venv/oldest/lowest.txt
	.venv/oldest/bin/pip install --quiet --requirement .venv/oldest/lowest.txt --editable '.[keras2,text,dask]' \
		build hatchling hypothesis jsonschema pandas pytest pytest-timeout pytest-xdist
	touch $@
