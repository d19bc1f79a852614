PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# The tests on Ray are one group, so one cluster runs at a time, and the other tests fill its waits.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

# Keeps another version of Ray off the network, where that tool and the right to use it are at hand.
LOOPBACK := $(if $(filter 0,$(shell id -u)),$(wildcard $(or $(RAYTRAIN_JOBS_SHARED),../shared)/loopback))

.PHONY: install demo test test-slow test-long test-floors test-oldest-ray test-gpu fuzz format bench docs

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
	$(PYTEST) -m 'slow and not long'

# What does not fit into CI's 40 minutes. Run it after a change to `submit`, preemption, the drill, `tune` or benchmarks.
test-long: $(INSTALLED)
	$(PYTEST) -m long

# All tests but the slow ones, with the lowest version of each dependency. It takes another 7 GB.
test-floors: .venv-floors/.installed
	$(LOOPBACK) .venv-floors/bin/pytest --numprocesses 2 --dist loadgroup -m 'not slow' $(ARGS)

.venv-floors/.installed: pyproject.toml
	test -x .venv-floors/bin/python || $(PYTHON) -m venv .venv-floors
	.venv-floors/bin/python .ci/floors.py > .venv-floors/floors.txt
	.venv-floors/bin/python -m pip install --quiet --constraint .venv-floors/floors.txt --editable '.[dev]'
	touch $@

# Two workers train, are killed and continue on the oldest Ray. All else is borrowed from .venv.
test-oldest-ray: .oldest-ray/.installed
	$(LOOPBACK) .oldest-ray/bin/python -m pytest tests/runtime/test_on_ray.py -k killed_workers_restart

.oldest-ray/.installed: $(INSTALLED)
	$(BIN)/python -m venv --clear .oldest-ray
	.oldest-ray/bin/python -m pip install --quiet --no-deps $$($(BIN)/python .ci/floors.py | grep '^ray==')
	realpath .venv/lib/python*/site-packages > $$(echo .oldest-ray/lib/python*/site-packages)/borrowed.pth
	touch $@

# On a machine with a GPU. It uses .venv if there is one, and else the Python at hand, and installs nothing.
test-gpu:
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu $(ARGS)

# The property tests, with new seeds and 1,000 examples each. An example may take 20 s, and a process 4 GB.
fuzz: $(INSTALLED)
	ulimit -d 4000000 && $(BIN)/pytest -n 2 --timeout 3600 --hypothesis-profile fuzz tests/test_properties.py $(ARGS)

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

bench: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks --json $(ARGS)

docs: $(INSTALLED)
	$(BIN)/python docs/job_keys.py > docs/job-keys.md
