PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-gpu lint install

run: install
	PATH="$(CURDIR)/$(BIN):$$PATH" deepspeed finetune/clm.py --deepspeed ds_configs/zero2.json

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

test-gpu: install
	$(BIN)/python -m pytest -m gpu --numprocesses 4

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
