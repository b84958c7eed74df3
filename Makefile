# Every target but gpu-check sets up $(VENV) by itself. It needs Python >= 3.11 and a C compiler.
# test-wide also needs the programs that scripts/install_programs.sh installs.
PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?=
BENCH_ARGS ?=
GPU_CHECK_ARGS ?=
# Processes for the tests. A GPU gets none but pytest's own, since some tests fill its memory.
JOBS ?= $(if $(CUDA),0,auto)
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
# Many tests start interpreters, which would each compile the package anew if bytecode were not kept.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest
# A file stays in one process, so that its fixtures are made once.
SHARED := --numprocesses=$(JOBS) --maxprocesses=8 --dist=loadfile

.PHONY: help demo test test-wide test-all soak fuzz lint build native wheel programs bench
.PHONY: gpu-bundle gpu-check
.NOTPARALLEL:

help:
	@echo "make demo               generate complex64 files, stream and check them"
	@echo "make test               run the quick tests, with CUDA simulated where there is no GPU"
	@echo "make test-wide          run the slow tests, and those of installation and the heavy partners"
	@echo "make test-all           run both"
	@echo "make soak               run the long tests, streaming for SOAK_SECONDS"
	@echo "make fuzz               fuzz the .npy, .npz, safetensors and Zarr parsers, for FUZZ_SECONDS each"
	@echo "make lint               run ruff, mypy and import-linter"
	@echo "make build              rebuild the C read loop in place"
	@echo "make wheel              build one manylinux wheel for Python 3.11 and later, in dist/"
	@echo "make bench              compare with other loaders; BENCH_ARGS=--help lists the options"
	@echo "make gpu-bundle         gather the wheels that gpu-check needs where there is no network"
	@echo "make gpu-check OUT=dir  test and benchmark on a GPU, with PYTHON's packages and those"

demo: $(VENV)/.has-package $(if $(CUDA),$(VENV)/.has-$(CUDA_EXTRA)) native
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test $(TEST_CUPY:%=$(VENV)/.has-%) native
	$(PYTEST) tests --ignore=tests/wide --ignore=tests/soak -m "not slow" $(SHARED) $(PYTEST_ARGS)

test-wide: programs $(VENV)/.has-test-all $(VENV)/.has-plot $(TEST_CUPY:%=$(VENV)/.has-%) native
	$(PYTEST) tests --ignore=tests/wide --ignore=tests/soak -m slow $(SHARED) $(PYTEST_ARGS)
	$(PYTEST) tests/wide -m "not alone" $(SHARED) $(PYTEST_ARGS)
	$(PYTEST) tests/wide -m alone $(PYTEST_ARGS)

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

# The wheel is built from the sdist, so nothing built earlier gets in. LDSHARED keeps out the
# library paths of this Python. auditwheel gives the oldest tag that the symbols allow, and refuses
# a wheel whose C loop did not compile.
wheel: $(VENV)/.has-wheel-tools
	rm -rf build/wheel dist/npystream-*.whl
	LDSHARED="$(CC) -shared" $(BIN)/python -m build --outdir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --strip --wheel-dir dist build/wheel/*.whl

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

$(VENV)/.has-wheel-tools: Makefile | $(BIN)/pip
	$(INSTALL) "auditwheel>=6.4" "build>=1.2" "patchelf>=0.17"
	@touch $@

$(VENV)/.has-simulated: Makefile | $(BIN)/pip
	$(INSTALL) "$(SIMULATED_CUPY)"
	@touch $@
