PYTHON ?= python$(shell cat .python-version)
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: demo test docs benchmark-tools

demo: .venv/installed
	$(BIN)/handful demo
	@echo "The command is $(BIN)/handful; activate .venv to have it on your PATH."

test: .venv/installed-dev docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

benchmark-tools: .venv/installed-benchmark

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

# The base install, without torch.
.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install --editable .
	@touch $@

.venv/installed-%: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install --editable ".[$*]"
	@touch $@
