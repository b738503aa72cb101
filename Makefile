PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
SLICE ?= $(shell git rev-parse HEAD 2>/dev/null || echo 0)
BIN := $(VENV)/bin
READY := $(VENV)/.installed
PYTEST := $(BIN)/python -m pytest --numprocesses=$(JOBS) --dist=loadgroup
# A little of each layer, with no process of its own.
QUICK := tests/core tests/strategy tests/collectives tests/variables/test_variable.py \
	tests/data/test_dataset.py tests/cluster/test_discovery.py tests/keras/test_hooks.py \
	tests/keras/test_metrics.py tests/test_api.py::test_snapshot

.PHONY: demo check test test-gpu test-slice test-matrix test-install test-ray soak soak-kills \
	test-ecosystem lint bench bytecode simulated-gpu

demo: $(READY)
	$(BIN)/python examples/train_keras.py $(ARGS)

check: lint bytecode
	$(PYTEST) --quiet $(QUICK) $(ARGS)

# The two runs fill each other's waits. pytest exits with 5 if ARGS leave it no test.
test: bytecode simulated-gpu
	@log=$$(mktemp); trap 'rm $$log' EXIT; \
	TEST_ON_GPUS=1 $(BIN)/python -m pytest $(ARGS) > $$log 2>&1 & \
	$(PYTEST) $(ARGS); on_cpus=$$?; wait $$!; on_gpus=$$?; \
	echo "On GPUs:"; cat $$log; \
	case $$on_cpus$$on_gpus in 00|05|50) ;; *) exit 1;; esac

test-gpu: bytecode
	TEST_ON_GPUS=1 $(PYTEST) --soak $(ARGS)

test-slice:
	$(MAKE) test ARGS="--slice=$(SLICE) $(ARGS)"

test-matrix:
	$(PYTHON) -m tests.environments matrix $(ARGS)

test-install:
	$(PYTHON) -m tests.environments install $(ARGS)

test-ray: $(READY)
	$(BIN)/python -m pip install --quiet --editable '.[ray]'
	$(BIN)/python -m pytest tests/clusters/on_ray.py $(ARGS)

test-ecosystem:
	$(PYTHON) -m tests.ecosystem $(ARGS)

soak: bytecode
	$(PYTEST) --soak $(ARGS)

soak-kills: $(READY)
	$(BIN)/python -m tests.checkpoint.soak $(ARGS)
	$(BIN)/python -m tests.elastic.soak $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(READY)
	$(BIN)/python -m benchmarks.fit_step $(ARGS)
	$(BIN)/python -m benchmarks.footprint $(ARGS)
	$(BIN)/python -m benchmarks.input_rate $(ARGS)
	$(BIN)/python -m benchmarks.worker_input $(ARGS)
	$(BIN)/python -m benchmarks.all_reduce $(ARGS)
	$(BIN)/python -m benchmarks.worker_step $(ARGS)
	$(BIN)/python -m benchmarks.limited_link $(ARGS)
	$(BIN)/python -m benchmarks.batch_norm $(ARGS)
	$(BIN)/python -m benchmarks.sharded_weights $(ARGS)
	$(BIN)/python -m benchmarks.one_model $(ARGS)
	$(BIN)/python -m benchmarks.faults $(ARGS)
	$(BIN)/python -m benchmarks.restart $(ARGS)
	$(BIN)/python -m benchmarks.resume_time $(ARGS)
	$(BIN)/python -m benchmarks.resume_save $(ARGS)
	$(BIN)/python -m benchmarks.coordinator $(ARGS)

# Tests start hundreds of processes, each of which would compile anew under PYTHONDONTWRITEBYTECODE.
bytecode: $(READY)
	$(BIN)/python -m compileall -q mirrorflow tests

simulated-gpu: $(READY)
	$(BIN)/python tests/simulated_gpu/build.py

$(READY): setup.py mirrorflow/versions.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[examples,test,lint]'
	touch $@
