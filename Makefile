# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: demo lab test bench stress notebooks
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-demo
	@$(BIN)/python notebooks/run.py notebooks/01-quickstart.ipynb

lab: $(VENV)/.has-lab
	$(BIN)/python -m jupyterlab notebooks $(ARGS)

test: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/python -m compileall -q src tests/*.py
	$(BIN)/pytest -n 2 -m "not slow" $(ARGS)

bench: $(VENV)/.has-dev
	$(BIN)/python benchmarks/bench.py $(ARGS)
	$(if $(ARGS),,$(BIN)/python benchmarks/scale.py)

stress: $(VENV)/.has-dev
	$(BIN)/python tests/stress.py $(or $(ARGS),200)

notebooks: $(VENV)/.has-lab $(VENV)/.has-demo
	$(BIN)/python notebooks/run.py --save $(or $(ARGS),notebooks/*.ipynb)

$(VENV)/.has-%: pyproject.toml
	@test -d $(BIN) || $(PYTHON) -m venv $(VENV)
	@echo "Installing dscache[$*] into $(VENV)"
	@$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
