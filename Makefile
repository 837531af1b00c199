VENV ?= .venv
BIN := $(VENV)/bin
# Tests and the demo run on this release. Where only its CPU build is at hand, that is enough.
TORCH ?= torch==2.16.0

.PHONY: setup demo test test-all lint

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	python3 -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/tscompile build HuggingFaceTB/SmolLM2-135M-Instruct -o smol.tsa
	$(BIN)/tsrun generate smol.tsa "What is the capital of France?"

test: setup
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test-all: setup
	$(BIN)/pip install --quiet --editable ".[dev,ray]"
	$(BIN)/pytest -n 2

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
