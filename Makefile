PYTHON ?= python3
VENV ?= .venv
MODEL ?= hf://HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?
# cpu, cuda, rocm, or auto: the build for this machine's GPU.
TORCH_BUILD ?= auto
FUZZ_SECONDS ?= 60
# Processes that run tests. Each needs about 3 GB. Tests often wait, so it takes three to fill two cores.
WORKERS ?= 3

BIN := $(VENV)/bin
CACHE := $(or $(LAYERLINE_TEST_CACHE),$(HOME)/.cache/layerline)
JUDGE := $(CACHE)/judge
TGI_CLIENT := $(CACHE)/clients/text-generation/.installed
AGENT_CLIENTS := $(CACHE)/clients/agents/.installed
GUIDELLM := $(CACHE)/clients/guidellm/.installed
LLAMA_CPP := $(CACHE)/llama.cpp-f5e6915
export LAYERLINE_LLAMA_CPP ?= $(LLAMA_CPP)
# The release that users upgrade from.
RELEASE ?= 6327d47
HELM := $(CACHE)/helm
SIMDE ?= $(CACHE)/simde/include
NATIVE := $(shell find shard_image/native -type f)
TIMED := @scripts/timed.sh
# Few of the installed modules are ever imported, and Python compiles those then, unless it is told not to.
LAZILY := $(if $(PYTHONDONTWRITEBYTECODE),,--no-compile)
INSTALL := $(BIN)/pip install --quiet $(LAZILY)
PYTEST := $(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder
E2E := env PYTHON=$(BIN)/python tests/e2e/run.sh

# The shard's image then reuses the objects of the kernels.
ifneq ($(shell command -v ccache),)
COMPILER_CACHE := CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_DIR="$(CACHE)/ccache" CCACHE_BASEDIR="$(CURDIR)" \
  CXX="$(CXX)" CCACHE_SLOPPINESS=locale SKBUILD_BUILD_DIR=build/native
endif

.PHONY: run check test test-long lint unit local-tests images e2e e2e-upgrade simulate fuzz soak soak-cluster sanitize cross-check \
  gpu-check gpu-compile installs generate lock judge helm

run: $(VENV)/.installed
	$(BIN)/layerline run "$(MODEL)" --shards 2 -p "$(PROMPT)"

check:
	@$(MAKE) --no-print-directory -j lint unit

# The Kubernetes tests have the machine to themselves. All that comes before them runs side by side.
test:
	$(TIMED) "all but the Kubernetes tests" $(MAKE) --no-print-directory -j images lint local-tests
	$(TIMED) "Kubernetes tests" $(E2E)

# The slow repetitions that `test` leaves out.
test-long: $(VENV)/.installed-dev judge $(TGI_CLIENT) $(AGENT_CLIENTS) $(LLAMA_CPP)/build/bin/llama-results
	$(TIMED) "long local tests" $(PYTEST) -m long tests/integration tests/simulation tests/unit
	$(TIMED) "all Kubernetes tests" $(E2E) --long

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(TIMED) mypy $(BIN)/mypy
	$(BIN)/lint-imports

unit: $(VENV)/.installed-dev
	$(TIMED) "unit tests" $(PYTEST) -k 'not triton' -m 'not long and not slow' tests/unit

# The longest files first, so that the workers end together.
local-tests: $(VENV)/.installed-dev judge $(TGI_CLIENT) $(LLAMA_CPP)/.unpacked
	@$(MAKE) --no-print-directory helm
	$(TIMED) "integration, simulation and unit tests" \
	  $(PYTEST) --durations=15 tests/integration tests/simulation tests/unit

images:
	$(TIMED) "testbed and images" $(E2E) --prepare

e2e: $(VENV)/.installed-dev
	$(E2E) $(ARGS)

# Installs the last release, and upgrades it to the working tree under load.
e2e-upgrade: $(VENV)/.installed-dev
	LAYERLINE_E2E_RELEASE=$(RELEASE) $(E2E) tests/e2e/upgrade_from_release.py $(ARGS)

simulate: $(VENV)/.installed-dev
	LAYERLINE_SIMULATIONS=1000 $(BIN)/pytest -n auto -m '' tests/simulation

fuzz: $(VENV)/.installed-dev
	$(BIN)/python scripts/list_requirements.py fuzz | $(INSTALL) -r /dev/stdin
	$(BIN)/python tests/fuzz/fuzz_header.py build/fuzz -max_total_time=$(FUZZ_SECONDS)

# guidellm, and longer runs of overload and of schemathesis.
soak: $(VENV)/.installed-dev $(GUIDELLM)
	LAYERLINE_SOAK=1 $(BIN)/pytest -s -m '' tests/soak tests/integration/api/test_overload.py tests/integration/api/test_openapi.py

# Mixed load, kills, drains and upgrades on Kubernetes, for LAYERLINE_SOAK_MINUTES (30).
soak-cluster: $(VENV)/.installed-dev
	$(E2E) -s tests/soak/cluster_soak.py

# The kernels' tests under AddressSanitizer and UBSan.
sanitize: $(VENV)/.installed-dev
	$(INSTALL) nanobind cmake
	PATH="$(abspath $(BIN)):$$PATH" scripts/sanitize.sh $(BIN)/python

# The Arm kernels under QEMU, and the AVX-512 ones through SIMDe.
cross-check: $(VENV)/.installed-dev
	test -d "$(SIMDE)" || micromamba create -q -y -p "$(CACHE)/simde" -c conda-forge simde
	scripts/cross_check.sh $(BIN)/python "$(SIMDE)" $(ARGS)

# On a GPU. It needs no network once .venv is installed. LLAMA_SERVER names the program to race against.
gpu-check: $(VENV)/.installed-dev
	$(BIN)/python tests/gpu/check.py $(if $(LLAMA_SERVER),--llama-server "$(LLAMA_SERVER)") $(ARGS)

# Every variant of every Triton kernel for every supported GPU. It needs none.
gpu-compile: $(VENV)/.installed-dev
	PYTHONPATH=tests $(BIN)/python tests/gpu/compile_kernels.py $(ARGS)

# The last commit as a wheel, an sdist and a git URL, each in a new environment.
installs:
	env $(COMPILER_CACHE) scripts/check_installs.sh "$(PYTHON)" "$(MODEL)"

generate: $(VENV)/.installed-dev helm
	$(BIN)/python scripts/generate_proto.py
	$(BIN)/python scripts/generate_crd.py
	PATH="$$PATH:$(HELM)/bin" $(BIN)/python scripts/generate_manifest.py

lock: $(VENV)/.installed-dev
	$(INSTALL) 'uv>=0.9'
	$(BIN)/python scripts/lock_images.py

# llama.cpp's programs, which the integration tests are judged by, an S3 server and a registry's client.
judge:
	@if (PATH="$(JUDGE)/bin:$$PATH"; command -v llama-quantize && command -v weed && command -v oras) >/dev/null; then :; \
	elif command -v micromamba >/dev/null; then scripts/timed.sh judges \
	  micromamba create -q -y -p "$(JUDGE)" -c conda-forge 'llama.cpp=*=cpu*' seaweedfs oras; \
	else echo "micromamba is not installed, so tests that need llama.cpp, weed or oras will be skipped." >&2; fi

helm:
	@if (PATH="$$PATH:$(HELM)/bin"; command -v helm) >/dev/null; then :; \
	elif command -v micromamba >/dev/null; then micromamba create -q -y -p "$(HELM)" -c conda-forge kubernetes-helm; \
	else echo "Neither helm nor micromamba is installed, so the chart's tests will be skipped." >&2; fi

$(LLAMA_CPP)/.unpacked: | $(VENV)/.installed-dev
	$(TIMED) "llama.cpp's source" $(BIN)/python scripts/fetch_llama_cpp.py $(@D)
	@touch $@

# conda-forge's llama.cpp is too old for some families and tensor types, so their long tests are judged by these programs.
$(LLAMA_CPP)/build/bin/llama-results: | $(LLAMA_CPP)/.unpacked
	cmake -S "$(LLAMA_CPP)" -B "$(LLAMA_CPP)/build" --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	  -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_UI=OFF \
	  -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_SERVER_CONNECT=OFF
	$(TIMED) "llama.cpp's programs" cmake --build "$(LLAMA_CPP)/build" -j $(WORKERS) \
	  --target llama-quantize llama-imatrix llama-perplexity llama-tokenize llama-results

# Each needs an older huggingface_hub than ours.
$(TGI_CLIENT):
	$(PYTHON) -m venv $(@D)
	$(TIMED) text-generation $(@D)/bin/pip install --quiet --no-compile text-generation==0.7.0
	@touch $@

$(GUIDELLM):
	$(PYTHON) -m venv $(@D)
	scripts/install_torch.sh $(@D)/bin/python cpu --no-compile
	$(@D)/bin/pip install --quiet --no-compile guidellm==0.8.1
	@touch $@

# These choose their own version of openai.
$(AGENT_CLIENTS):
	$(PYTHON) -m venv $(@D)
	$(TIMED) "LangChain and pydantic-ai" $(@D)/bin/pip install --quiet --no-compile \
	  langchain-openai==1.8.11 'pydantic-ai-slim[openai]==2.85.0'
	@touch $@

$(VENV)/.torch:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "layerline needs Python 3.11 or newer; set PYTHON")'
	$(PYTHON) -m venv $(VENV)
	$(TIMED) torch scripts/install_torch.sh $(BIN)/python $(TORCH_BUILD) $(LAZILY)
	@touch $@

$(VENV)/.installed: $(VENV)/.torch pyproject.toml $(NATIVE)
	@echo "Installing layerline and compiling its kernels, which takes a minute or two" >&2
	@rm -rf build/native
	$(TIMED) layerline env $(COMPILER_CACHE) $(INSTALL) -e '.[shard]'
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	@$(BIN)/python scripts/list_requirements.py operator dev >$(VENV)/dev.txt
	$(TIMED) "development tools" $(INSTALL) -r $(VENV)/dev.txt
	@touch $@
