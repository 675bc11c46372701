PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
LOCK := requirements.lock
INSTALL := -m pip install --quiet
TEST := -m pytest -n 2 --dist loadfile

.PHONY: install demo test test-fast lint docs test-wheel test-newest lock

# An empty environment, made again when the version of Python changes.
.venv/created: .python-version
	$(PYTHON) -m venv --clear .venv
	touch $@

# The product alone, at the locked versions.
.venv/installed: .venv/created pyproject.toml $(LOCK)
	$(BIN)/python $(INSTALL) --constraint $(LOCK) --editable .
	touch $@

# The development tools too.
.venv/installed-dev: .venv/installed
	$(BIN)/python $(INSTALL) --constraint $(LOCK) --editable '.[dev]'
	touch $@

install: .venv/installed-dev

demo: .venv/installed
	$(BIN)/lapsight demo

test: install
	$(BIN)/python $(TEST)

test-fast: install
	$(BIN)/python $(TEST) -m 'not slow and not gpu'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports

# The manual as a site, in build/site. A warning, such as a broken link, is an error.
docs: install
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet docs build/site

# The demo as a user gets it: from the wheel, without the lock, in a clean environment.
test-wheel: install
	$(PYTHON) -m venv --clear .venv-wheel
	$(BIN)/python -m build --quiet --outdir .venv-wheel/dist
	.venv-wheel/bin/python $(INSTALL) .venv-wheel/dist/*.whl
	cd .venv-wheel && bin/lapsight demo
	rm -r .venv-wheel

# The tests with the newest releases that pyproject.toml allows.
test-newest:
	$(PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/python $(INSTALL) --editable '.[dev]'
	.venv-newest/bin/python $(TEST)

# Keeps the versions that still fit. `make lock UPGRADE=--upgrade` takes the newest.
lock:
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --quiet --no-annotate \
		--python-version $(PYTHON_VERSION) \
		--custom-compile-command 'make lock' --output-file $(LOCK) $(UPGRADE)
