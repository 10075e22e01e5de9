# Everything is installed into .venv and built in build/. PYTHON picks the interpreter.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
JOBS ?= auto
# The one with no suffix also goes in as PTX, for later cards.
WHEEL_ARCHITECTURES ?= 80-real;89-real;90-real;100;120-real

BIN := $(CURDIR)/.venv/bin
# Never quiet, since PyTorch and the build each take minutes. Only --verbose shows the build's steps.
PIP := $(BIN)/python -m pip install --disable-pip-version-check
EDITABLE := $(PIP) --verbose --no-build-isolation --config-settings=build-dir=build/venv
PYTEST := $(BIN)/python -m pytest -n $(JOBS) --maxprocesses 8
export PATH := $(BIN):$(PATH)

.PHONY: install demo test test-full lint docs dist clean install-with-tests

.venv/ready: pyproject.toml
	$(PYTHON) scripts/make_venv.py .venv
	@echo "Installing PyTorch and the build tools, unless they are here already"
	$(PIP) "torch>=2.11" "scikit-build-core>=0.11" "cmake>=3.26" ninja
	touch $@

install: .venv/ready
	@echo "Building seamops; the first time takes a few minutes"
	$(EDITABLE) --editable ".[transformers]"
	@$(BIN)/seamops info

install-with-tests: .venv/ready
	@echo "Building seamops and its tests; the first time takes a few minutes"
	$(EDITABLE) --config-settings=cmake.define.SEAMOPS_BUILD_TESTS=ON --editable ".[dev]"
	@$(BIN)/seamops info

demo: install
	$(BIN)/python examples/demo.py --model "$(MODEL)"

test: install-with-tests
	ctest --test-dir build/venv --output-on-failure
	$(PYTEST)

test-full: install-with-tests
	ctest --test-dir build/venv --output-on-failure
	SEAMOPS_TEST_EXAMPLES=1000 $(PYTEST) --slow
	$(PIP) uv
	.ci/check_oldest build/venv --slow
	scripts/check_vllm.sh
	.ci/check_hip build/rocm
	scripts/check_emulated.sh
	scripts/sanitize_cpu.sh
	scripts/fuzz.sh
	scripts/check_arm.sh
	scripts/sanitize_gpu.sh

.venv/linters-ready: .venv/ready
	$(EDITABLE) --editable ".[dev,lint]"
	touch $@

lint: .venv/linters-ready
	git ls-files '*.h' '*.c' '*.cpp' '*.cu' '*.cuh' | xargs clang-format --dry-run --Werror
	ruff format --check .
	ruff check .
	mypy

.venv/sphinx-ready: .venv/ready
	$(EDITABLE) --editable ".[transformers,docs]"
	touch $@

# Needs Doxygen.
docs: .venv/sphinx-ready
	mkdir -p build
	sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . build/html
	@echo "The manual is at build/html/docs/index.html"

dist: .venv/ready
	$(PIP) build
	rm -rf dist
	CMAKE_ARGS="-DSEAMOPS_GPU=CUDA $(CMAKE_ARGS)" CUDAARCHS="$(WHEEL_ARCHITECTURES)" \
	  $(BIN)/python -m build --no-isolation

clean:
	rm -rf .venv build dist
