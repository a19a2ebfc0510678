PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed

# DVC's stages call `python`.
export PATH := $(BIN):$(PATH)
export DVC_NO_ANALYTICS := 1

.PHONY: all install test lint shipped

all: $(INSTALLED)
	$(BIN)/dvc repro
	$(BIN)/opcost estimate step meta-llama/Llama-3.1-8B --gpu h100 --predictor outputs/dvc/export

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[train,dev]"
	touch $@

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Retrain the predictor that ships in the package, on every public table.
shipped: $(INSTALLED)
	$(BIN)/opcost pipeline data=all output_dir=outputs/shipped
	rm -rf opcost/shipped
	cp -R outputs/shipped/export opcost/shipped
