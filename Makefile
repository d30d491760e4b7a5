PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SECONDS_EACH ?= 60
SCHEDULES ?= 2000000
PYTEST := $(BIN)/python -m pytest --numprocesses=logical --maxprocesses=4 --dist=worksteal
CORE := trl_shared/_native/core.abi3.so

.PHONY: demo test test-slow lint docs bench explore fuzz soak upstream

demo: $(VENV)/.has-demo $(CORE)
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-dev $(CORE)
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.has-dev $(CORE)
	$(PYTEST) -m slow

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.has-docs
	$(BIN)/python -m mkdocs build --strict

bench: $(VENV)/.has-bench $(VENV)/.tried-reverb $(CORE)
	$(BIN)/python -m benchmarks

explore: $(VENV)/.has-dev
	SCHEDULES=$(SCHEDULES) $(PYTEST) tests/explorer

soak: $(VENV)/.has-dev $(CORE)
	$(BIN)/python -m tests.soak

fuzz: $(VENV)/.has-dev $(VENV)/.has-fuzz $(CORE)
	$(BIN)/python -m tests.fuzz.frames -max_total_time=$(SECONDS_EACH) -rss_limit_mb=4096
	$(BIN)/python -m tests.fuzz.files -max_total_time=$(SECONDS_EACH) -rss_limit_mb=4096

upstream: $(VENV)/.has-upstream $(CORE)
	$(if $(TORCHRL),,$(error give a clone of TorchRL, as in make upstream TORCHRL=../rl))
	$(BIN)/python -m tests.upstream "$(TORCHRL)" $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Reverb has wheels only for x86-64 and Python 3.9 to 3.11. Elsewhere its benchmark is skipped.
$(VENV)/.tried-reverb: | $(BIN)/python
	$(PYTHON) -m venv $(VENV)/reverb
	$(VENV)/reverb/bin/python -m pip install dm-reverb==0.14.0 tensorflow-cpu==2.14.0 "numpy<2" \
		|| rm -r $(VENV)/reverb
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@

$(CORE): setup.py $(wildcard trl_shared/_native/*/*.[ch]) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --editable .
