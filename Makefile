# Every target sets up what it needs, in .venv and .peers.
PYTHON ?= python3
BIN := .venv/bin
SOURCE := .ci algorithms benchmarks docs/generate.py examples generators notebooks schedules src tests setup.py

.PHONY: demo test test-slow test-torch test-outside test-arm soak soak-arm api pages lint wheel installs notebooks check-notebooks classify bench clean

demo: .venv/with-dev
	$(BIN)/python examples/demo.py

test: .venv/with-dev
	$(BIN)/pytest -n auto -m "not slow and not torch and not outside and not arm"

test-slow: .venv/with-dev
	$(BIN)/pytest -n auto -m "slow and not torch"

# This downloads PyTorch, and the weights of two networks.
test-torch: .venv/with-test-torch
	$(BIN)/pytest -n auto --dist loadfile -m torch

# ONNX's node tests, and PyTorch's samples of its operators.
test-outside: .venv/with-test-torch
	$(BIN)/pytest -n auto -m outside

# Bundles for Arm, under qemu. This needs gcc-aarch64-linux-gnu, qemu-user and llvm-19.
test-arm: .venv/with-dev .peers/arm/with-packages
	$(BIN)/pytest -n auto --dist loadfile -m arm

# Thousands of random problems, and of damaged files. `make soak SEEDS=180:500` draws others.
SEEDS ?= 0:180
soak: .venv/with-dev
	SEEDS=$(SEEDS) $(BIN)/pytest -n auto --hypothesis-profile soak \
		tests/ops/test_properties.py tests/test_parsers.py tests/onnx/test_onnx_random.py

# More problems on Arm, at half a core-minute a seed, and all the functions of one element.
soak-arm: SEEDS = 1:30
soak-arm: .venv/with-dev .peers/arm/with-packages
	SEEDS=$(SEEDS) $(BIN)/pytest -n auto --dist loadfile -m arm

# Pins whatever has become public. It refuses if anything has gone.
api: .venv/with-test-torch
	$(BIN)/python tests/test_api.py

# The pages of the manual that are read off the code.
pages: .venv/with-dev
	$(BIN)/python docs/generate.py

lint: .venv/with-dev
	$(BIN)/ruff check $(SOURCE)
	$(BIN)/ruff format --check $(SOURCE)
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: .venv/with-dev
	$(BIN)/python .ci/check_wheel.py

installs: .venv/with-dev .peers/oldest .peers/newest
	$(BIN)/python .ci/check_installs.py .peers/oldest/bin/python .peers/newest/bin/python

notebooks: .venv/with-explore
	$(BIN)/jupyter lab notebooks

# `make check-notebooks SAVE=--save` also stores their outputs.
check-notebooks: .venv/with-dev
	$(BIN)/python .ci/run_notebooks.py $(SAVE)

classify: .venv/with-examples
	$(BIN)/python examples/classify.py $(IMAGE)

# `make bench ONLY=conv` runs the suites whose names start so.
bench: .venv/with-bench .peers/onednn .peers/libxsmm
	$(BIN)/python -m pip install --quiet --no-deps ncnn pnnx
	LD_LIBRARY_PATH="$(CURDIR)/.peers/onednn/lib:$(CURDIR)/.peers/libxsmm/lib" \
		$(BIN)/python benchmarks/run.py $(ONLY)

clean:
	rm -rf .venv .peers build dist src/*.egg-info src/hlprims/runtime/*.so

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml setup.py $(shell find src/hlprims/runtime/c) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
PACKAGE_onednn := onednn=3.13=omp*
PACKAGE_libxsmm := libxsmm=1.17
PACKAGE_oldest := python=3.11
PACKAGE_newest := python=3.13
PACKAGE_arm = python=$(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())')

.peers/arm: export CONDA_SUBDIR := linux-aarch64
.peers/arm: | $(BIN)/python

# All that the package depends on there, which leaves out Halide.
.peers/arm/with-packages: pyproject.toml | .peers/arm
	$(BIN)/python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' < $< \
		| grep -v halide | $(BIN)/python -m pip install --quiet --upgrade --target .peers/arm/packages \
		--only-binary :all: --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 -r /dev/stdin
	touch $@

.peers/%:
	$(if $(CONDA),,$(error micromamba, mamba or conda is needed to install $*))
	$(CONDA) create --yes --quiet --prefix "$(CURDIR)/$@" --override-channels --channel conda-forge "$(PACKAGE_$*)"
