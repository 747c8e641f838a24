PYTHON ?= python3
DEV := .venv
DEMO := .venv-demo

.PHONY: demo test lint format bench

demo: $(DEMO)/.installed
	$(DEMO)/bin/orchestra demo

# Tests start hundreds of processes, which would each compile Orchestra if Python writes no bytecode.
test: $(DEV)/.installed
	$(DEV)/bin/python -m compileall -q orchestra
	$(DEV)/bin/pytest -q -n auto --maxprocesses 4

lint: $(DEV)/.installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

format: $(DEV)/.installed
	$(DEV)/bin/ruff check --fix-only .
	$(DEV)/bin/ruff format .

bench: $(DEV)/.installed
	$(DEV)/bin/python benchmarks/loop.py
	$(DEV)/bin/python benchmarks/data.py
	$(DEV)/bin/python benchmarks/files.py
	$(DEV)/bin/python benchmarks/tuning.py
	$(DEV)/bin/python benchmarks/journal.py

$(DEV)/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install --quiet -r requirements-dev.txt
	touch $@

$(DEMO)/.installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install --quiet -e ".[demo]"
	touch $@
