PYTHON ?= python3
DEV := .venv
DEMO := .venv-demo
PEERS := .venv-peers
PIP_OPTIONS ?=
PEERS_OPTIONS ?=

# Tests start hundreds of processes, which would each compile whatever has no bytecode yet.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo dev test lint format soak bench bench-peers

demo: $(DEMO)/.installed
	$(DEMO)/bin/orchestra demo

dev: $(DEV)/.installed

test: $(DEV)/.installed
	$(DEV)/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: $(DEV)/.installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

format: $(DEV)/.installed
	$(DEV)/bin/ruff check --fix-only .
	$(DEV)/bin/ruff format .

soak: $(DEV)/.installed
	$(DEV)/bin/python -m tests.survival.soak

bench: $(DEV)/.installed
	$(DEV)/bin/python benchmarks/ranks.py
	$(DEV)/bin/python benchmarks/memory.py
	$(DEV)/bin/python benchmarks/files.py
	$(DEV)/bin/python benchmarks/tuning.py
	$(DEV)/bin/python benchmarks/journal.py
	$(DEV)/bin/python benchmarks/growth.py
	$(DEV)/bin/python benchmarks/parts.py
	$(DEV)/bin/python -m benchmarks.checks
	$(MAKE) bench-peers

bench-peers: $(PEERS)/.installed
	$(PEERS)/bin/python -m benchmarks.peers $(PEERS_OPTIONS)

$(DEV)/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install --quiet $(PIP_OPTIONS) -r requirements-dev.txt
	touch $@

$(DEMO)/.installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install --quiet -e ".[demo]"
	touch $@

$(PEERS)/.installed: pyproject.toml requirements-peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet $(PIP_OPTIONS) -r requirements-peers.txt
	touch $@
