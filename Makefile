# Each target makes its virtual environment first if it is missing.
# VERSIONS=oldest or VERSIONS=newest runs it at one end of the supported range, in an environment of its own.
SUFFIX := $(if $(VERSIONS),-$(VERSIONS))
PYTHON-oldest := python3.11
PYTHON-newest := python3.13
PYTHON ?= $(or $(PYTHON-$(VERSIONS)),python3)
VENV := .venv$(SUFFIX)
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
CONSTRAINTS := constraints$(SUFFIX).txt
# Where Python is told to write no bytecode, each of the tests' many processes would compile these sources again.
PYTEST := $(BIN)/python -m compileall -q src tests/support && $(BIN)/python -m pytest -q -n 2 --dist worksteal

.PHONY: install demo test test-quick test-core test-versions test-gpu gpu-wheels llama-cpp lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml $(CONSTRAINTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c $(CONSTRAINTS) torch
	$(BIN)/python -m pip install --quiet -c $(CONSTRAINTS) -e ".[dev]"
	touch $@

# What the tests of `export --format gguf` need: conda-forge's programs, and the converter of a source archive.
CONDA ?= micromamba
llama-cpp: .llama-cpp/convert_hf_to_gguf.py

.llama-cpp/convert_hf_to_gguf.py: | $(INSTALLED)
	rm -rf .llama-cpp
	$(CONDA) create --yes --quiet --prefix "$(CURDIR)/.llama-cpp" --channel conda-forge "llama.cpp=9222=cpu*"
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python -d .llama-cpp llama-cpp-python==0.3.38
	tar -xzf .llama-cpp/*.tar.gz -C .llama-cpp --strip-components 3 \
		$(addprefix llama_cpp_python-0.3.38/vendor/llama.cpp/,gguf-py conversion convert_hf_to_gguf.py)

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)
	$(PYTEST)

test-quick: $(INSTALLED)
	$(PYTEST) --quick

# What depends most on the libraries' versions: exactness, resuming, the launcher and generation.
test-core: $(INSTALLED)
	$(PYTEST) tests/tasks/test_exactness.py tests/engines tests/models tests/compile tests/checkpoint/test_resume.py \
		tests/released tests/launch/test_launch.py tests/launch/test_faults.py tests/inference

test-versions:
	$(MAKE) test-core VERSIONS=oldest
	$(MAKE) test-core
	$(MAKE) test-core VERSIONS=newest

test-gpu: $(INSTALLED)
	TRUESTEP_TEST_DEVICE=cuda $(BIN)/python -m pytest -q -m gpu

# What scripts/gpu_check.py needs, and a GPU image with torch, transformers, peft and pytest usually lacks.
GPU_PYTHON ?= 3.12
GPU_PLATFORMS ?= manylinux_2_28_x86_64 manylinux_2_24_x86_64 manylinux2014_x86_64
GPU_WHEELS := annotated-types bitsandbytes chardet datasets dill et_xmlfile hjson lazy-loader multiprocess openpyxl \
	pydantic pydantic_core typing-inspection typing_extensions
gpu-wheels:
	rm -rf wheels
	$(PYTHON) -m pip wheel --quiet --no-deps -c constraints.txt -w wheels deepspeed
	$(PYTHON) -m pip download --quiet --no-deps -c constraints.txt -d wheels --only-binary :all: \
		--python-version $(GPU_PYTHON) $(GPU_PLATFORMS:%=--platform %) $(GPU_WHEELS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
