# Every target sets up what it needs in .venv. All it asks of the machine is Python 3.14.
PYTHON ?= python3.14
BIN := .venv/bin
# Without compiled bytecode, vLLM takes a minute to start.
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraints requirements.lock
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-all test-fast lint benchmark gpu-check gpu-dry-run lock

demo: .venv/installed
	$(BIN)/vllm-prism demo

test: .venv/installed-dev
	$(PYTEST) -m 'not exhaustive'

test-all: .venv/installed-dev $(BIN)/lm_eval
	$(PYTEST)

test-fast: .venv/installed-dev
	$(BIN)/pytest -m 'not slow'

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy vllm_prism patches
	$(BIN)/lint-imports

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks.speed

gpu-check: .venv/installed-dev
	$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "No GPU was found.")'
	$(BIN)/pytest tests/engine/test_attention.py tests/engine/test_sampler.py tests/engine/test_gpu.py
	$(BIN)/pytest tests/models/test_models.py -k publishers
	$(BIN)/python -m benchmarks.gpu

gpu-dry-run: .venv/installed-dev
	$(BIN)/python -m benchmarks.dry_run

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --group dev --universal --python-version 3.14 \
		--no-header --no-annotate --output-file requirements.lock

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'uv>=0.14,<0.15'

# lm-evaluation-harness is only a client in the tests, and its dependencies clash with ours.
$(BIN)/lm_eval: $(BIN)/uv
	UV_TOOL_DIR=.venv/tools UV_TOOL_BIN_DIR=$(BIN) $(BIN)/uv tool install --quiet --force --python $(BIN)/python \
		--compile-bytecode 'lm-eval[api]>=0.4.13,<0.5'

.venv/installed: $(BIN)/uv pyproject.toml setup.py requirements.lock
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[ray]' --group dev
	touch $@
