PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed

# DVC's stages call `python`.
export PATH := $(BIN):$(PATH)
export DVC_NO_ANALYTICS := 1
# AVX-512 rounds differently. Keeping to AVX2 gives the hashes in dvc.lock on any x86 Linux machine that has it.
ifneq ($(shell grep -s -m1 -ow avx2 /proc/cpuinfo),)
export NPY_ENABLE_CPU_FEATURES := X86_V3
export OPENBLAS_CORETYPE := Haswell
endif

.PHONY: all install test lint contracts shipped shipped-costs

all: $(INSTALLED)
	$(BIN)/dvc repro
	$(BIN)/opcost estimate step meta-llama/Llama-3.1-8B --gpu h100 --predictor outputs/dvc/export

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[train,web,dev]"
	touch $@

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Feed our plans to the real engines and trainers, in environments that this builds under .contracts/.
contracts: $(INSTALLED)
	$(BIN)/pytest contracts --capture=no

SHIPPED_PIPELINE := $(BIN)/opcost pipeline data=all output_dir=outputs/shipped
define install_shipped
rm -rf opcost/shipped
cp -R outputs/shipped/export opcost/shipped
rm -f opcost/shipped/tables/.lock
$(BIN)/python -m opcost.pipeline.manual_tables README.md docs/accuracy.md
endef

# Retrain the predictor that ships in the package, on every public table.
shipped: $(INSTALLED)
	$(SHIPPED_PIPELINE)
	$(install_shipped)

# The same, but keep its op models, and fit only tables that it lacks. Without a fit cache, they take most of the time.
shipped-costs: $(INSTALLED)
	$(SHIPPED_PIPELINE) $(addprefix --stage ,fetch ingest)
	$(BIN)/python -m opcost.pipeline.shipped_ops outputs/shipped
	$(SHIPPED_PIPELINE) $(addprefix --stage ,clean_runs fit_engines score_memory score_training export)
	$(install_shipped)
