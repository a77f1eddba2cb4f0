PYTHON ?= python3
VENV ?= .venv
MODEL ?= hf://HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?
# cpu, cuda, or auto: cuda where there is an NVIDIA GPU.
TORCH_BUILD ?= auto

BIN := $(VENV)/bin
JUDGE := $(or $(LAYERLINE_TEST_CACHE),$(HOME)/.cache/layerline)/judge
NATIVE := $(wildcard shard_image/native/*)

.PHONY: run check test lint e2e simulate generate judge
.NOTPARALLEL:

run: $(VENV)/.installed
	$(BIN)/layerline run "$(MODEL)" --shards 2 -p "$(PROMPT)"

check: lint
	$(BIN)/pytest tests/unit

test: lint judge
	$(BIN)/pytest tests/unit tests/simulation tests/integration
	PYTHON=$(BIN)/python tests/e2e/run.sh

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

e2e: $(VENV)/.installed-dev
	PYTHON=$(BIN)/python tests/e2e/run.sh $(ARGS)

simulate: $(VENV)/.installed-dev
	LAYERLINE_SIMULATIONS=10000 $(BIN)/pytest tests/simulation

generate: $(VENV)/.installed-dev
	$(BIN)/python scripts/generate_proto.py
	$(BIN)/python scripts/generate_crd.py

# llama.cpp's programs, which the integration tests are judged by.
judge:
	@if [ -x "$(JUDGE)/bin/llama-quantize" ] || command -v llama-quantize >/dev/null; then :; \
	elif command -v micromamba >/dev/null; then micromamba create -q -y -p "$(JUDGE)" -c conda-forge 'llama.cpp=*=cpu*'; \
	else echo "Neither llama.cpp nor micromamba is installed, so the tests that it judges will be skipped." >&2; fi

$(VENV)/.torch:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "layerline needs Python 3.11 or newer; set PYTHON")'
	$(PYTHON) -m venv $(VENV)
	scripts/install_torch.sh $(BIN)/python $(TORCH_BUILD)
	touch $@

$(VENV)/.installed: $(VENV)/.torch pyproject.toml $(NATIVE)
	@echo "Installing layerline and compiling its kernels, which takes a minute or two" >&2
	$(BIN)/pip install --quiet -e '.[shard]'
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python scripts/list_requirements.py operator dev | $(BIN)/pip install --quiet -r /dev/stdin
	touch $@
