# Runs check-gpu, and installs uv if PATH has none. The interpreter of .venv is set by .python-version.
PYTHON ?= python3
BIN := .venv/bin
# uv installs no bytecode. Unless Python may write it, every process compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu check-gpu lint venv venv-dev

demo: venv
	$(BIN)/python train.py +experiment=demo

test: venv-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

test-gpu: venv-dev
	$(BIN)/python -m pytest -m gpu

check-gpu:
	$(PYTHON) scripts/check_gpu.py $(if $(DATA),--data "$(DATA)") $(if $(ROWS),--rows $(ROWS))

lint: venv-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

venv:
	@PYTHON="$(PYTHON)" sh scripts/setup_venv.sh

venv-dev: venv
	@PYTHON="$(PYTHON)" sh scripts/setup_venv.sh dev
