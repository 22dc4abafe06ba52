# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: demo lab test bench bench-against bench-large stress notebooks
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-demo
	@$(BIN)/python notebooks/run.py notebooks/01-quickstart.ipynb

# With the environment first on PATH, so that `pip` in a notebook or in its terminal is this one's.
lab: $(VENV)/.has-lab $(VENV)/.has-torch
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m jupyterlab notebooks $(ARGS)

test: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	@$(BIN)/python -m compileall -q src tests/*.py
	$(BIN)/pytest -n 3 -m "not slow and not thorough" --in-memory $(ARGS)

# Every topic, or one with TOPIC=save. ARGS alone names benchmarks in bench.py.
TOPIC ?= $(if $(ARGS),bench,$(filter-out against common,$(basename $(notdir $(sort $(wildcard benchmarks/*.py))))))
bench: $(VENV)/.has-dev
	@for topic in $(TOPIC); do echo "== $$topic"; $(BIN)/python benchmarks/$$topic.py $(ARGS) || exit; done

# The rows of bench.py beside those of an earlier commit.
bench-against: $(VENV)/.has-dev
	$(BIN)/python benchmarks/against.py $(or $(COMMIT),HEAD) $(ARGS)

# 100 million rows, which take about 35 GB under TMPDIR. ARGS=20 runs 20 million.
bench-large: $(VENV)/.has-dev
	$(BIN)/python benchmarks/scale.py rows $(or $(ARGS),100)

stress: $(VENV)/.has-dev
	$(BIN)/python tests/stress.py $(or $(ARGS),200)
	$(BIN)/python tests/stress_remote.py $(or $(REMOTE_ROUNDS),$(if $(ARGS),1,10))

notebooks: $(VENV)/.has-lab $(VENV)/.has-torch $(VENV)/.has-demo
	$(BIN)/python notebooks/run.py --save $(or $(ARGS),notebooks/*.ipynb)

$(VENV)/.has-%: pyproject.toml
	@test -d $(BIN) || $(PYTHON) -m venv $(VENV)
	@echo "Installing dscache[$*] into $(VENV)"
	@$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
