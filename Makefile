PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# The tests on Ray are one group, so one cluster runs at a time, and the other tests fill its waits.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

.PHONY: install demo test test-slow format bench docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/raytrain-jobs demo

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PYTEST) -m 'not slow'

# More faults on real Ray, and the benchmarks' own tests.
test-slow: $(INSTALLED)
	$(PYTEST) -m slow

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

bench: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks --json $(ARGS)

docs: $(INSTALLED)
	$(BIN)/python docs/job_keys.py > docs/job-keys.md
