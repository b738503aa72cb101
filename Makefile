PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: demo test test-matrix test-install test-ray soak soak-kills lint bench

demo: $(READY)
	$(BIN)/python examples/train_keras.py $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest --numprocesses=$(JOBS) --dist=loadgroup $(ARGS)

test-matrix:
	$(PYTHON) -m tests.environments matrix $(ARGS)

test-install:
	$(PYTHON) -m tests.environments install $(ARGS)

test-ray: $(READY)
	$(BIN)/python -m pip install --quiet --editable '.[ray]'
	$(BIN)/python -m pytest tests/clusters/on_ray.py $(ARGS)

soak:
	$(MAKE) test ARGS="--soak $(ARGS)"

soak-kills: $(READY)
	$(BIN)/python -m tests.checkpoint.soak $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(READY)
	$(BIN)/python -m benchmarks.fit_step $(ARGS)
	$(BIN)/python -m benchmarks.footprint $(ARGS)
	$(BIN)/python -m benchmarks.input_rate $(ARGS)
	$(BIN)/python -m benchmarks.all_reduce $(ARGS)
	$(BIN)/python -m benchmarks.worker_step $(ARGS)
	$(BIN)/python -m benchmarks.faults $(ARGS)
	$(BIN)/python -m benchmarks.coordinator $(ARGS)

$(READY): setup.py mirrorflow/versions.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[examples,mpi,test,lint]'
	touch $@
