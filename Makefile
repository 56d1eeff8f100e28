# Every target installs what it needs, given Python 3.11 to 3.14 and a C++20 compiler. See docs/install.md.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000
ARCH ?= aarch64 ppc64le

# `make serve` has a small environment of its own. The other targets share .venv, which holds the ordinary vllm wheel,
# the test tools, and the zentorch and Triton providers.
SERVE_VENV ?= $(if $(filter zentorch triton,$(CPU_OPS_PROVIDER)),.venv,.venv-serve)

export PATH := $(CURDIR)/.venv/bin:$(PATH)
INSTALL := .venv/bin/uv pip install --python .venv/bin/python --compile-bytecode
PYTEST := OMP_WAIT_POLICY=passive .venv/bin/pytest --numprocesses 2 --dist loadfile
CXX_SOURCES := CMakeLists.txt $(shell find csrc)

.PHONY: install serve wheel test test-all test-isas test-foreign test-foreign-serving test-compilers lint compare-vllm

install: .venv/.installed

serve: $(SERVE_VENV)/.installed
	VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=$(if $(filter Darwin,$(shell uname)),lo0,lo) \
		$(SERVE_VENV)/bin/vllm serve $(MODEL) --host 127.0.0.1 --port $(PORT) $(ARGS)

# The build reads torch's headers and links to libtorch_cpu, but never imports torch, so it needs none of torch's
# dependencies, which include 3 GB of CUDA.
wheel:
	$(PYTHON) -m venv build/wheel-venv
	build/wheel-venv/bin/pip install --quiet cmake ninja 'scikit-build-core>=0.11'
	build/wheel-venv/bin/pip install --no-compile --no-deps torch==2.13.0
	. build/wheel-venv/bin/activate && pip wheel --no-deps --no-build-isolation --wheel-dir dist .

test: install
	$(PYTEST) -m "not slow" $(ARGS)

test-all: install
	$(PYTEST) $(ARGS)

test-isas: .venv/.dependencies
	.venv/bin/python -m tests.isas $(ARGS)

# ARGS chooses among the op tests, so with ARGS only those run.
test-foreign: .venv/.dependencies $(if $(ARGS),,test-foreign-serving)
	for arch in $(ARCH); do .venv/bin/python -m tests.foreign.ops $$arch $(ARGS) || exit; done

test-foreign-serving: install
	for arch in $(ARCH); do .venv/bin/pytest tests/foreign -m $$arch $(ARGS) || exit; done

test-compilers: .venv/.dependencies
	$(INSTALL) ziglang
	.venv/bin/python -m tests.isas.compilers

# VLLM is a version, a wheel or a folder. See docs/internals/new-vllm.md.
compare-vllm: install
	.venv/bin/python -m tests.upstream $(VLLM) $(ARGS)

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/clang-format --dry-run --Werror $$(find csrc tests benchmarks -name '*.h' -o -name '*.cpp')
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo
	.venv/bin/python -m tests.isas.tidy

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet uv

.venv/.dependencies: pyproject.toml | .venv/bin/uv
	$(INSTALL) --requirements pyproject.toml --extra vllm --extra zen --extra plot --extra dev
	touch $@

# The install is editable, so only a change to the C++ repeats it. It builds against the torch in .venv.
.venv/.installed: .venv/.dependencies $(CXX_SOURCES)
	$(INSTALL) --no-deps --no-build-isolation --reinstall --config-settings build-dir=build/extension --editable .
	touch $@

# Any other environment is one for serving.
%/.installed: scripts/install-serving pyproject.toml $(CXX_SOURCES)
	PYTHON='$(PYTHON)' scripts/install-serving $* --editable . --config-settings build-dir=build/serve
	touch $@
