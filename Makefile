# Every target makes the environment that it needs, in .venv.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# CuPy and NVRTC must match the driver. With no driver they still compile, so the tests take them on any Linux.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\).*/\1/p')
CUDA := $(if $(filter Linux,$(shell uname)),$(if $(filter 12,$(DRIVER)),cuda12,cuda13))
# Some checks take a TARGET. With no card, CUDA's run on the tests' simulator.
TARGET ?= cpu
ON_TARGET := $(if $(DRIVER),,$(if $(filter cuda,$(TARGET)),$(BIN)/python -m tests.simulator))
SOURCES := pyproject.toml setup.py $(wildcard genericfunc/*.c genericfunc/include/*.h targets/cpu/*.c targets/runtime/*.[ch])

.PHONY: demo test long cuda opencl arm fuzz stress sweep onnx models lint docs wheel installs lowest bench gpu clean

demo: $(VENV)/.demo $(VENV)/.opencl $(if $(DRIVER),$(VENV)/.$(CUDA))
	$(BIN)/python examples/photo_edges.py

# The tests that need PyTorch skip without it. EXTRAS=torch installs it first.
test: $(VENV)/.test $(VENV)/.dask $(VENV)/.demo $(VENV)/.opencl $(CUDA:%=$(VENV)/.%) $(EXTRAS:%=$(VENV)/.%)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 $(or $(ARGS),--one-in 10 -m 'not arm')

# Every test that is marked long, such as the random programs. `test` takes a sample.
long: $(VENV)/.test $(VENV)/.opencl $(CUDA:%=$(VENV)/.%)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m 'long and not cuda and not arm' $(ARGS)

# Every test of CUDA, with the demo's. With no card, `test` takes a sample.
cuda: $(VENV)/.test $(VENV)/.demo $(VENV)/.$(CUDA) $(EXTRAS:%=$(VENV)/.%)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m cuda $(ARGS)

# The OpenCL tests on Mesa's Rusticl and on Intel's runtime for CPUs, where `test` has the first driver that it finds.
opencl: $(VENV)/.test $(VENV)/.dask $(VENV)/.demo $(VENV)/.opencl $(VENV)/intel/lib/libintelocl.so
	$(BIN)/python tools/opencl_drivers.py rusticl $(ARGS)
	$(BIN)/python tools/opencl_drivers.py intel --prefix $(VENV)/intel $(ARGS)

# A sample of the CPU's tests, built for aarch64 and run under qemu-user.
arm: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m arm $(ARGS)

# Random programs from fresh seeds, against the reference.
fuzz: $(VENV)/.test $(VENV)/.opencl $(CUDA:%=$(VENV)/.%)
	$(ON_TARGET) $(BIN)/python -m tests.random_programs $(if $(filter cpu,$(TARGET)),,--target '$(TARGET)') $(ARGS)

# The long forms of the random, fuzzing and failure tests, where `test` takes a sample.
stress: $(VENV)/.test $(VENV)/.opencl $(CUDA:%=$(VENV)/.%)
	STRESS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 2 tests/stress tests/random_programs \
		tests/topi/graph/test_random_graphs.py tests/targets/opencl/test_barriers.py $(ARGS)

# Every built-in operator on every target and dtype, where `test` takes a sample.
sweep: $(VENV)/.test $(VENV)/.torch $(VENV)/.opencl $(CUDA:%=$(VENV)/.%)
	FULL_SWEEP=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 tests/topi/ops tests/topi/test_routes.py $(ARGS)

# All of ONNX's node cases. On the CPU it also rewrites the table of operators.
onnx: $(VENV)/.test $(VENV)/.opencl $(CUDA:%=$(VENV)/.%)
	$(ON_TARGET) $(BIN)/python tools/onnx_cases.py --target '$(TARGET)' --jobs $(shell getconf _NPROCESSORS_ONLN) \
		$(if $(filter cpu,$(TARGET)$(ARGS)),--table docs/onnx-operators.md) $(ARGS)

# Real models, which it downloads, against ONNX Runtime: all of them on the CPU, and two on another TARGET.
models: $(VENV)/.models $(VENV)/.opencl $(CUDA:%=$(VENV)/.%)
	$(ON_TARGET) $(BIN)/python tools/onnx_models.py --target '$(TARGET)' \
		$(or $(ARGS),$(if $(filter cpu,$(TARGET)),,minilm resnet50))
	$(if $(filter cpu,$(TARGET)$(ARGS)),$(BIN)/python examples/rank_sentences.py)
	$(if $(filter cpu,$(TARGET)$(ARGS)),$(BIN)/python examples/chat.py 'What is the capital of France?')

lint: $(VENV)/.lint $(VENV)/.test $(VENV)/.dask $(VENV)/.opencl
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, as a site.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict --site-dir '$(CURDIR)/out/site'

# Builds the wheel, installs it in a clean environment, and runs it outside the checkout.
wheel: $(VENV)/.installs
	$(BIN)/python tools/check_install.py wheel

# The same for the sdist, a git URL, each extra, no compiler and the oldest dependencies.
installs: $(VENV)/.installs
	$(BIN)/python tools/check_install.py $(ARGS)

# The tests, on the lowest version of each dependency that pyproject.toml allows.
lowest: $(VENV)/.installs
	$(BIN)/python tools/check_install.py lowest-tests

# OpenBLAS is left to detect the CPU itself, so that NumPy is at its best.
bench: $(VENV)/.peers $(VENV)/.dask $(VENV)/.models $(VENV)/.opencl $(if $(DRIVER),$(VENV)/.$(CUDA))
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ARGS)

gpu: $(VENV)/.test $(VENV)/.demo $(VENV)/.peers $(VENV)/.models $(VENV)/.opencl $(VENV)/.$(CUDA)
	$(BIN)/python -m pip install -q --disable-pip-version-check 'cupy-$(CUDA)x[ctk]'
	PYTHON=$(BIN)/python tools/on_a_gpu.sh $(ARGS)

clean:
	rm -rf $(VENV) build out

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# In a folder of its own, so that no other test finds it. It needs the second package, and does not say so.
$(VENV)/intel/lib/libintelocl.so: | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check --ignore-installed --prefix $(VENV)/intel \
		intel-opencl-rt intel-cmplr-lib-rt

$(VENV)/installed: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check -e .
	@touch $@

# An extra's own packages, without building this project once more for each.
$(VENV)/.%: $(VENV)/installed
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['$*'], sep='\n')" > $@.txt
	$(BIN)/python -m pip install -q --disable-pip-version-check -r $@.txt
	@mv $@.txt $@
