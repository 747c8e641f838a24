PYTHON ?= python3
DEV := .venv
DEMO := .venv-demo
PEERS := .venv-peers
LOWEST := .venv-lowest
LOWEST_FSDP := .venv-lowest-fsdp
NEWEST := .venv-newest
NEWEST_PYTHON ?= python3.14
PIP_OPTIONS ?=
PEERS_OPTIONS ?=

EXTRAS := cloud,demo,jax,mlflow,report,tables,tensorboard,testing,torch,vision,wandb
TEST_TOOLS := $(shell grep -E '^(psutil|pytest)' requirements-dev.txt)
FIRST_WITH_FSDP := $(shell sed -n 's/^FIRST_WITH_FSDP = //p' tests/versions/two_ranks.py)
# These reach every dependency, and need neither Transformers nor a browser.
CORE_TESTS ?= $(addprefix tests/, \
	core events formats journal/test_format.py damage/test_files.py cli/test_every_command.py \
	trainer/test_resuming.py trainer/test_dead_names.py dataset/test_traces.py hapi/test_traces.py \
	own_loop/test_live_run.py workers/test_faults.py vision/test_decode.py vision/test_transforms.py \
	backends/test_every_backend.py backends/test_torch.py versions/two_ranks.py files/test_parquet.py \
	workers/test_exits.py workers/test_views.py \
	trackers/test_files.py trackers/test_services.py report/test_content.py testing/test_strategies.py)

# Tests start hundreds of processes, which would each compile whatever has no bytecode yet.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo dev test test-long test-gpu lint format docs soak soak-buckets soak-ranks exits bench bench-peers
.PHONY: test-versions test-lowest test-lowest-fsdp test-newest

demo: $(DEMO)/.installed
	$(DEMO)/bin/orchestra demo

dev: $(DEV)/.installed

test: $(DEV)/.installed
	$(DEV)/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not long"

test-long: $(DEV)/.installed
	$(DEV)/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal -m long

test-gpu: $(DEV)/.installed
	HF_HUB_OFFLINE=1 $(DEV)/bin/pytest -q -m gpu

test-versions: test-lowest test-lowest-fsdp test-newest

# Old releases warn of their own use of newer ones.
test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -q -W ignore $(CORE_TESTS)

test-lowest-fsdp: $(LOWEST_FSDP)/.installed
	$(LOWEST_FSDP)/bin/pytest -q -W ignore tests/versions/two_ranks.py

test-newest: $(NEWEST)/.installed
	$(NEWEST)/bin/pytest -q $(CORE_TESTS)

lint: docs
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

docs: $(DEV)/.installed
	$(DEV)/bin/mkdocs build

format: $(DEV)/.installed
	$(DEV)/bin/ruff check --fix-only .
	$(DEV)/bin/ruff format .

soak: $(DEV)/.installed
	$(DEV)/bin/python -m tests.survival.soak

soak-buckets: $(DEV)/.installed
	SOAK=1 $(DEV)/bin/pytest -q -s tests/buckets/test_kills.py tests/buckets/test_every_request.py

soak-ranks: $(DEV)/.installed
	$(DEV)/bin/pytest -q tests/invariance

exits: $(DEV)/.installed
	$(DEV)/bin/python -m tests.survival.exits_of_threads
	$(DEV)/bin/python -m tests.ranks.exits

bench: $(DEV)/.installed
	$(DEV)/bin/python benchmarks/ranks.py
	$(DEV)/bin/python benchmarks/invariance.py
	$(DEV)/bin/python benchmarks/memory.py
	$(DEV)/bin/python benchmarks/tuning.py
	$(DEV)/bin/python benchmarks/journal.py
	$(DEV)/bin/python benchmarks/growth.py
	$(DEV)/bin/python benchmarks/parts.py
	$(DEV)/bin/python -m benchmarks.checks
	$(DEV)/bin/python -m benchmarks.adopt
	$(DEV)/bin/python benchmarks/revisit.py
	$(DEV)/bin/python -m benchmarks.buckets
	$(MAKE) bench-peers

bench-peers: $(PEERS)/.installed
	$(PEERS)/bin/python -m benchmarks.peers $(PEERS_OPTIONS)

$(DEV)/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install --quiet $(PIP_OPTIONS) -r requirements-dev.txt
	touch $@

$(LOWEST)/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python tests/versions/bounds.py > $(LOWEST)/bounds.txt
	$(LOWEST)/bin/pip install --quiet $(PIP_OPTIONS) -r $(LOWEST)/bounds.txt -e . $(TEST_TOOLS)
	touch $@

$(LOWEST_FSDP)/.installed: pyproject.toml requirements-dev.txt tests/versions/two_ranks.py
	$(PYTHON) -m venv $(LOWEST_FSDP)
	$(LOWEST_FSDP)/bin/pip install --quiet $(PIP_OPTIONS) -e ".[tables,testing]" torch==$(FIRST_WITH_FSDP) $(TEST_TOOLS)
	touch $@

$(NEWEST)/.installed: pyproject.toml requirements-dev.txt
	$(NEWEST_PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --upgrade $(PIP_OPTIONS) -e ".[$(EXTRAS)]" $(TEST_TOOLS)
	touch $@

$(DEMO)/.installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install --quiet -e ".[demo]"
	touch $@

$(PEERS)/.installed: pyproject.toml requirements-peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet $(PIP_OPTIONS) -r requirements-peers.txt
	touch $@
