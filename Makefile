PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint

run: .venv/installed-run
	$(BIN)/pytest -n auto $(ARGS)

# Each worker takes a stretch of neighbouring tests, so that a slow fixture is built only once.
test: .venv/installed-test
	$(BIN)/pytest -n auto --dist=worksteal tests $(ARGS)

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
