# `make setup` once; the other targets rebuild what has changed.
VENV ?= .venv
BUILD ?= build
CUDA ?= AUTO
# The GPUs to build for, such as '80;90a;100;120'. By default, those of this machine.
CUDAARCHS ?=
JOBS ?= $(shell nproc)
# Extra arguments for the demo, the benchmark or pytest.
ARGS ?=
# vLLM pins its own PyTorch, so it gets an environment of its own.
VLLM_VENV ?= $(BUILD)/vllm

PYTHON := $(abspath $(VENV))/bin/python
export PATH := $(abspath $(VENV))/bin:$(PATH)
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))

CONFIGURE := cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING \
	-DATTNKIT_CUDA=$(CUDA) -DCMAKE_CUDA_ARCHITECTURES='$(or $(CUDAARCHS),OFF)' \
	-DPython_EXECUTABLE=$(PYTHON)
NATIVE_SOURCES = $(shell find include src tests examples -name '*.h' -o -name '*.cpp' \
	-o -name '*.cu' -o -name '*.cuh')
# The C++ files of this configuration, which leaves out src/cuda where there is no nvcc.
HOST_SOURCES = grep -oP '"file": "$(CURDIR)/\K(src|tests)/.*\.cpp' \
	$(BUILD)/compile_commands.json | sort -u

.PHONY: setup build demo bench wheel cpp-example test models vllm sanitize aarch64 lint format clean

$(PYTHON):
	@echo "There is no $(PYTHON): run 'make setup' first." >&2; exit 1

# pip installs the Python side alone, so that the kernels compile once, in $(BUILD).
setup:
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --editable '.[dev]' --config-settings=wheel.cmake=false
	$(MAKE) build

build: | $(PYTHON)
	$(CONFIGURE)
	cmake --build $(BUILD) --parallel $(JOBS) --target attnkit_native
	install -C $(BUILD)/_native.so python/attnkit/_native.so

demo: build
	$(PYTHON) examples/demo.py $(ARGS)

bench: build
	$(PYTHON) -m bench $(ARGS)

# This takes the compiled kernels from $(BUILD).
wheel: build
	rm -rf dist
	$(PYTHON) -m pip wheel . --quiet --no-deps --no-build-isolation --wheel-dir dist \
		--config-settings=build-dir=$(BUILD)

# Builds and runs examples/cpp against the installed package alone.
cpp-example: build
	rm -rf $(BUILD)/installed $(BUILD)/example
	cmake --install $(BUILD) --prefix $(BUILD)/installed --component cpp
	cmake -S examples/cpp -B $(BUILD)/example -G Ninja \
		-DCMAKE_PREFIX_PATH=$(abspath $(BUILD))/installed
	cmake --build $(BUILD)/example
	$(BUILD)/example/decode

test: wheel cpp-example
	$(CONFIGURE) -DATTNKIT_TESTS=ON
	cmake --build $(BUILD) --parallel $(JOBS)
	ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error
	ATTNKIT_TEST_WHEEL=$$(echo dist/*.whl) \
		$(PYTHON) -m pytest --numprocesses=$(JOBS) --maxprocesses=6 $(ARGS)

# Every model type of transformers against eager attention. ARGS=--write renews docs/models.md.
models: build
	$(PYTHON) tests/transformers_sweep.py $(ARGS)

# The vLLM backend against vLLM's own classes. With a GPU, also in its engine.
vllm: build
	test -x $(VLLM_VENV)/bin/python || $(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/python -m pip install --quiet --no-compile 'vllm==0.36.*' hypothesis pytest \
		--editable . --config-settings=wheel.cmake=false
	$(VLLM_VENV)/bin/python -m pytest tests/with_vllm tests/test_vllm_tensors.py $(ARGS)

# The C++ tests under ASan with UBSan, then under TSan.
sanitize: sanitize-address,undefined sanitize-thread
sanitize-%: | $(PYTHON)
	cmake -S . -B $(BUILD)/$@ -G Ninja -DATTNKIT_CUDA=OFF -DATTNKIT_PYTHON=OFF -DATTNKIT_TESTS=ON \
		-DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O1 -g1 -fsanitize=$* -fno-sanitize-recover=all'
	cmake --build $(BUILD)/$@ --parallel $(JOBS) --target attnkit_tests
	TSAN_OPTIONS=die_after_fork=0 $(BUILD)/$@/tests/cpp/attnkit_tests --gtest_brief=1

# The C++ tests, cross-built and emulated. Debian: g++-aarch64-linux-gnu, googletest, qemu-user.
ARM := $(abspath $(BUILD))/aarch64
CONFIGURE_ARM := cmake -G Ninja --log-level=WARNING --toolchain $(CURDIR)/cmake/aarch64.cmake \
	-DCMAKE_INSTALL_PREFIX=$(ARM)/prefix
# qemu-user 7.2 ignores MADV_POPULATE_WRITE, and aborts when a threaded program's child starts a thread.
BEYOND_QEMU := AFreshArrayIsMapped|AForkedChildGetsItsOwnPool
aarch64: | $(PYTHON)
	$(CONFIGURE_ARM) -S /usr/src/googletest -B $(ARM)/googletest -DBUILD_GMOCK=OFF
	cmake --build $(ARM)/googletest --target install
	$(CONFIGURE_ARM) -S . -B $(ARM) -DATTNKIT_CUDA=OFF -DATTNKIT_PYTHON=OFF -DATTNKIT_TESTS=ON
	cmake --build $(ARM) --parallel $(JOBS)
	ctest --test-dir $(ARM) --parallel $(JOBS) --output-on-failure --no-tests=error \
		--exclude-regex '$(BEYOND_QEMU)'

lint: | $(PYTHON)
	$(CONFIGURE) -DATTNKIT_TESTS=ON
	@clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(HOST_SOURCES) | xargs -P $(JOBS) -n 1 clang-tidy -p $(BUILD) --quiet
	clang-tidy --quiet examples/cpp/*.cpp -- -std=c++20 -Iinclude
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m ruff check .
	$(PYTHON) -m mypy python bench examples
	lint-imports --no-cache

format: | $(PYTHON)
	@clang-format -i $(NATIVE_SOURCES)
	$(PYTHON) -m ruff check --fix-only .
	$(PYTHON) -m ruff format .

clean:
	rm -rf $(BUILD) dist python/attnkit/_native.so
