PYTHON ?= python3
VENV ?= .venv
MARKS ?= thorough
BIN = $(VENV)/bin

.PHONY: demo test test-thorough lint docs bench

demo: $(VENV)/.installed
	run=runs/demo-$$(date +%Y%m%d-%H%M%S); \
	$(BIN)/bellmax train ppo CartPole-v1 --run-dir $$run && $(BIN)/bellmax eval $$run

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -q -m "not thorough"

test-thorough: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -q -m "$(MARKS)"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	$(BIN)/mkdocs build -q

# One workload alone: make bench WORKLOADS=ppo-cartpole
bench: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/run.py $(WORKLOADS)
	$(if $(WORKLOADS),,$(BIN)/python benchmarks/starting.py)
	$(if $(WORKLOADS),,$(BIN)/python benchmarks/growth.py)
	$(BIN)/python benchmarks/pictures.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Bellmax needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@ $(VENV)/.installed
