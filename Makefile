PYTHON ?= python3
BIN := .venv/bin
# The tests read saved models with this version too, which llama.cpp's converter and many servers use.
TRANSFORMERS_4 := "transformers==4.57.*" "huggingface-hub==0.36.*" "tokenizers==0.22.*"

.PHONY: run quick test test-gpu test-recipes lint install

run: install
	PATH="$(CURDIR)/$(BIN):$$PATH" deepspeed finetune/clm.py --deepspeed ds_configs/zero2.json

quick: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal --ignore tests/runs --ignore tests/benchmarks

# Ranks often wait for each other and for the disk, so a third worker keeps two cores busy.
test: install
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal

test-gpu: install
	$(BIN)/python -m pytest -m gpu --numprocesses 4

test-recipes: install
	$(BIN)/python -m pytest -m recipes tests/finetune/commands/test_recipes.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/transformers-4 $(TRANSFORMERS_4)
	touch $@
