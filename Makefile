# Each target does its own set-up, into .venv. It takes Python 3.10 or later and a C++20 compiler.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000
ARCH ?= aarch64 ppc64le

export PATH := $(CURDIR)/.venv/bin:$(PATH)
INSTALL := .venv/bin/uv pip install --python .venv/bin/python --compile-bytecode
PYTEST := OMP_WAIT_POLICY=passive .venv/bin/pytest --numprocesses 2 --dist loadfile

.PHONY: install serve test test-all test-isas test-foreign test-compilers lint

install: .venv/.installed

serve: install
	VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=$(if $(filter Darwin,$(shell uname)),lo0,lo) \
		.venv/bin/vllm serve $(MODEL) --host 127.0.0.1 --port $(PORT) $(ARGS)

test: install
	$(PYTEST) -m "not slow" $(ARGS)

test-all: install
	$(PYTEST) $(ARGS)

test-isas: .venv/.dependencies
	.venv/bin/python -m tests.isas $(ARGS)

test-foreign: .venv/.dependencies
	for arch in $(ARCH); do .venv/bin/python -m tests.isas.foreign $$arch $(ARGS) || exit; done

test-compilers: .venv/.dependencies
	$(INSTALL) ziglang
	.venv/bin/python -m tests.isas.compilers

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/clang-format --dry-run --Werror $$(find csrc tests -name '*.h' -o -name '*.cpp')
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo
	.venv/bin/python -m tests.isas.tidy

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet uv

.venv/.dependencies: pyproject.toml | .venv/bin/uv
	$(INSTALL) --requirements pyproject.toml --extra vllm --extra zen --extra plot --extra dev
	touch $@

# Editable, and built against the torch that is already there.
.venv/.installed: .venv/.dependencies CMakeLists.txt $(shell find csrc)
	$(INSTALL) --no-deps --no-build-isolation --reinstall --config-settings build-dir=build/extension --editable .
	touch $@
