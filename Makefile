# Needs Python 3.11 or later. To choose one: make demo PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint bench

demo: .venv/.installed
	$(BIN)/lowtail demo

test: .venv/.installed-extras
	$(BIN)/python -m pytest --numprocesses logical --maxprocesses 4 --dist loadfile

lint: .venv/.installed-extras
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed
	$(BIN)/python benchmarks/compare.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "lowtail needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing lowtail into .venv. The first time takes a few minutes."
	$(INSTALL) .
	@touch $@

.venv/.installed-extras: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing lowtail and every extra into .venv. The first time takes a few minutes."
	$(INSTALL) '.[dev,minari,ray,server]'
	@touch .venv/.installed $@
