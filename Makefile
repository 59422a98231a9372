PYTHON ?= python3
OLD_TORCH ?= 2.4.1
BIN := .venv/bin

.PHONY: run test test-old lint

run: .venv/installed-run
	$(BIN)/pytest -n auto $(ARGS)

# Each worker takes a stretch of neighbouring tests, so that a slow fixture is built only once.
test: .venv/installed-test
	$(BIN)/pytest -n auto --dist=worksteal tests $(ARGS)

# In one process, so that the environment is built only once. It needs micromamba.
test-old: .venv/installed-test
	$(BIN)/pytest --long -k "$(OLD_TORCH) and not quick" tests/worker/watch $(ARGS)

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-run: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(INSTALL_FLAGS) --editable '.[torch]'
	touch $@

.venv/installed-test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(INSTALL_FLAGS) --editable '.[torch,test,lint]'
	touch .venv/installed-run $@
