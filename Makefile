PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest

.PHONY: demo test test-oldest lint docs

demo: .venv/ready
	$(BIN)/plfed fit

test: .venv/ready
	$(BIN)/pytest -n 2 --dist loadfile

# The tests again, with each dependency at the oldest version that pyproject.toml and the other packages allow.
test-oldest: $(OLDEST)/ready
	$(OLDEST)/bin/pytest -n 2 --dist loadfile

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/ready
	$(BIN)/mkdocs build --strict

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

$(OLDEST)/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install --quiet uv
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --resolution lowest-direct --editable ".[dev]"
	touch $@
