PYTHON ?= python3
SPEC ?= inventories/local/cluster.yaml
WORKERS ?= --numprocesses 2 --dist loadgroup --no-loadscope-reorder
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: up down test test-long lint compiled bench docs hosts hosts-down

up: .venv/installed
	@sh scripts/install-tools.sh images
	@$(BIN)/mqdeploy up $(SPEC)

down: .venv/installed
	@$(BIN)/mqdeploy down $(SPEC)

test: lint compiled
	@sh scripts/install-tools.sh images tests
	$(BIN)/mqdeploy images build --rabbitmq 4.2 --rabbitmq 3.13
	$(BIN)/pytest $(WORKERS)

# The version matrix, larger clusters and chaos.
test-long: compiled
	@sh scripts/install-tools.sh images tests long
	$(BIN)/mqdeploy images build --rabbitmq 4.2 --rabbitmq 4.1 --rabbitmq 4.0 --rabbitmq 3.13
	$(BIN)/pytest $(WORKERS) -m long

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# As pip does for a wheel. Under PYTHONDONTWRITEBYTECODE, every run of the command would compile the package again.
compiled: .venv/installed-dev
	$(BIN)/python -m compileall -q deployer

# `make bench` runs them all; `make bench ONLY=failover` one.
ONLY ?= deploy topology client hosts commands failover handover stability
bench: compiled
	@sh scripts/install-tools.sh images benchmarks
	$(BIN)/mqdeploy images build --rabbitmq 4.2 --rabbitmq 3.13
	for name in $(ONLY); do $(BIN)/python -m benchmarks.$$name || exit; done

docs: .venv/installed-dev
	$(BIN)/python scripts/reference.py

hosts: .venv/installed
	@sh scripts/install-tools.sh images
	@$(BIN)/python -m tests.hosts.fleet up

hosts-down: .venv/installed
	@$(BIN)/python -m tests.hosts.fleet down

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed
