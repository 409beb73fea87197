PYTHON ?= python3
BIN := .venv/bin
INSTALL = $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# msprobe gets an environment of its own, and only where its runner lies beside the checkout.
PEER := $(if $(wildcard ../shared/tools/run_peer.py),.venv-peer/bin/msprobe)

.PHONY: run test lint container bench

run: .venv/installed
	$(BIN)/apicheck run examples/sample-dump

test: .venv/installed-dev .venv/torch-npu/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

container: .venv/installed-dev .venv/torch-npu/installed
	bash .ci/container

bench: export PEER_PYTHON := $(if $(PEER),$(abspath .venv-peer/bin/python))

bench: .venv/installed-dev $(PEER)
ifndef WORK
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.injection
	$(BIN)/python -m benchmarks.causes
endif
	set -f; $(BIN)/python -m benchmarks.speed $(WORK)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[mindspore]'
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[mindspore,ray,tensorboard,paddle,dev]'
	touch $@

# For the tests' Ascend rig. It lies apart, since `import torch` loads any torch_npu that it finds.
.venv/torch-npu/installed: constraints.txt | $(BIN)/python
	rm -rf $(@D)
	$(INSTALL) --no-deps --target $(@D) torch-npu
	touch $@

.venv-peer/bin/msprobe:
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/pip install --quiet --constraint constraints.txt torch mindspore numpy mindstudio-probe==26.2.0
