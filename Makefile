# Every target but gpu-check sets up $(VENV) by itself. It needs Python >= 3.11 and a C compiler.
# test-wide also needs the programs that scripts/install_programs.sh installs.
PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?=
BENCH_ARGS ?=
GPU_CHECK_ARGS ?=
FUZZ_SECONDS ?= 60
SOAK_SECONDS ?= 600

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --quiet
# The driver's major CUDA version, empty without a GPU, and the extra that matches it.
# gpu-check asks by itself, under a time limit.
CUDA := $(if $(filter-out gpu-%,$(MAKECMDGOALS)),$(shell $(PYTHON) scripts/cuda_version.py))
CUDA_EXTRA := $(if $(filter 12,$(CUDA)),cuda12,cuda13)
# The simulator replaces entry points inside CuPy, so it is tied to one series.
SIMULATED_CUPY := cupy-cuda13x==14.2.*
TEST_CUPY := $(if $(CUDA),$(CUDA_EXTRA),$(if $(filter Linux,$(shell uname -s)),simulated))

.PHONY: help demo test test-wide test-all soak fuzz lint build native programs bench
.PHONY: gpu-bundle gpu-check
.NOTPARALLEL:

help:
	@echo "make demo               generate complex64 files, stream and check them"
	@echo "make test               run the tests, with CUDA simulated where there is no GPU"
	@echo "make test-wide          run the tests of installation and of the heavy partners"
	@echo "make test-all           run both"
	@echo "make soak               run the long tests, streaming for SOAK_SECONDS"
	@echo "make fuzz               fuzz the .npy, .npz, safetensors and Zarr parsers, for FUZZ_SECONDS each"
	@echo "make lint               run ruff, mypy and import-linter"
	@echo "make build              rebuild the C read loop in place"
	@echo "make bench              compare with other loaders; BENCH_ARGS=--help lists the options"
	@echo "make gpu-bundle         gather the wheels that gpu-check needs where there is no network"
	@echo "make gpu-check OUT=dir  test and benchmark on a GPU, with PYTHON's packages and those"

demo: $(VENV)/.has-package $(if $(CUDA),$(VENV)/.has-$(CUDA_EXTRA)) native
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test $(TEST_CUPY:%=$(VENV)/.has-%) native
	$(BIN)/python -m pytest tests --ignore=tests/wide --ignore=tests/soak $(PYTEST_ARGS)

test-wide: programs $(VENV)/.has-test-all $(VENV)/.has-plot $(TEST_CUPY:%=$(VENV)/.has-%) native
	$(BIN)/python -m pytest tests/wide $(PYTEST_ARGS)

test-all: test test-wide

# Installing these changes the system, so it is never done unasked.
programs:
	@scripts/install_programs.sh --check

soak: $(VENV)/.has-test native
	SOAK_SECONDS=$(SOAK_SECONDS) $(BIN)/python -m pytest tests/soak -raP $(PYTEST_ARGS)

# Inputs worth keeping, and any that fail, are left in build/fuzz.
fuzz: $(VENV)/.has-test $(VENV)/.has-atheris native
	$(BIN)/python -m tests.fuzz.run npy build/fuzz $(FUZZ_SECONDS)
	$(BIN)/python -m tests.fuzz.run npz build/fuzz $(FUZZ_SECONDS)
	$(BIN)/python -m tests.fuzz.run safetensors build/fuzz $(FUZZ_SECONDS)
	$(BIN)/python -m tests.fuzz.run_zarr metadata build/fuzz $(FUZZ_SECONDS)
	$(BIN)/python -m tests.fuzz.run_zarr shard build/fuzz $(FUZZ_SECONDS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

build: $(VENV)/.has-package
	$(BIN)/python scripts/build_native.py --force

native: $(BIN)/pip
	@$(BIN)/python scripts/build_native.py

bench: $(VENV)/.has-test-all $(VENV)/.has-plot $(if $(CUDA),$(VENV)/.has-$(CUDA_EXTRA)) native
	$(BIN)/python -m bench $(BENCH_ARGS)

gpu-bundle: $(BIN)/pip
	$(BIN)/python scripts/gpu_bundle.py

gpu-check:
	$(if $(OUT),,$(error Name a folder for the results: make gpu-check OUT=folder))
	$(PYTHON) scripts/gpu_check.py "$(OUT)" $(GPU_CHECK_ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	"npystream needs Python 3.11 or later; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# A .has-NAME file records that the extra NAME is installed as pyproject.toml now lists it.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(if $(filter test-all-12,$*-$(CUDA)),$(error The heavy partners need a CUDA 13 driver))
	$(INSTALL) --editable ".[$*]"
	@touch $@

$(VENV)/.has-package: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.has-atheris: Makefile | $(BIN)/pip
	$(INSTALL) "atheris>=3"
	@touch $@

$(VENV)/.has-simulated: Makefile | $(BIN)/pip
	$(INSTALL) "$(SIMULATED_CUPY)"
	@touch $@
