# Every target sets up what it needs: in the active environment, or else in .venv.
# conda's base environment is active in most shells without being meant, so it does not count.
ACTIVE := $(or $(VIRTUAL_ENV),$(if $(filter-out base,$(CONDA_DEFAULT_ENV)),$(CONDA_PREFIX)))
ENVIRONMENT := $(or $(ACTIVE),.venv)
PYTHON = "$(ENVIRONMENT)/bin/python"
LARGEBATCH = $(PYTHON) -m largebatch

# Recipes read these from the environment, so a value is never run as shell code.
VARIABLES := TABLE SCALE CLUSTER DATA ONLY SEEDS RESULTS
$(foreach name,$(VARIABLES),$(eval export LB_$(name) := $$(if $$(filter command,$$(origin $(name))),$$(value $(name)))))
unexport $(VARIABLES)
# DATA is a pack for ImageNet, or NAME=PACK pairs with commas between them.
OPTIONS = set --; \
	case "$$LB_DATA" in "") ;; *=*) set -f; IFS=,; for pair in $$LB_DATA; do set -- "$$@" --data "$$pair"; done; unset IFS ;; \
	*) set -- --data "imagenet=$$LB_DATA" ;; esac; \
	set -- "$$@" $${LB_SCALE:+--scale "$$LB_SCALE"} $${LB_CLUSTER:+--cluster "$$LB_CLUSTER"} $${LB_ONLY:+--only "$$LB_ONLY"} \
	$${LB_SEEDS:+--seeds "$$LB_SEEDS"} $${LB_RESULTS:+--results "$$LB_RESULTS"};

.PHONY: help demo reproduce-table tables plots report test test-slow test-gpu test-slurm soak lint bench gpu-budget gpu-bundle gpu-check lock install install-dev

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "make %-16s %s\n", $$1, $$2}'

demo: install ## train a small grid here, print its table and draw its figure
	@$(OPTIONS) $(LARGEBATCH) reproduce demo "$$@"

reproduce-table: install ## TABLE=goyal-table1 [SCALE=] [CLUSTER=] [DATA=] [ONLY=] [SEEDS=] [RESULTS=]
	@test -n "$$LB_TABLE" || { echo "Name a table with TABLE=, one of:"; $(LARGEBATCH) list; exit 2; }
	@$(OPTIONS) $(LARGEBATCH) reproduce "$$LB_TABLE" "$$@"

tables: install ## rebuild every table that has runs, with no training
	@$(PYTHON) analysis/tables.py "$${LB_RESULTS:-results}"

plots: install ## redraw every figure that has runs
	@$(PYTHON) analysis/figures.py "$${LB_RESULTS:-results}"

report: install ## write results/report.html: every table that has runs, with its claims and figures
	@$(PYTHON) analysis/report.py "$${LB_RESULTS:-results}"

test: install-dev ## the quick tests: no root, SLURM, GPU or download
	$(PYTHON) -m pytest -n 2 --dist worksteal

test-slow: install-dev ## compiled training, full-size networks, every table at smoke scale, and installing from a wheel
	$(PYTHON) -m pytest -n 2 --dist worksteal -m slow

# test-slow already runs the kernels' own tests in Triton's interpreter.
test-gpu: install-dev ## the GPU tests, on two simulated H100s (needs g++)
	tests/gpu/simulate --gpus 2 $(PYTHON) -m pytest -n 2 --dist worksteal -m gpu --ignore tests/test_triton.py

test-slurm: install-dev ## start a private SLURM cluster (needs root on Debian), test on it and stop it
	tests/slurm/with-cluster.sh $(PYTHON) -m pytest -m slurm

soak: install-dev ## throw 50 random faults at a grid on that cluster
	tests/slurm/with-cluster.sh $(PYTHON) tests/slurm/soak.py

lint: install-dev ## ruff and mypy
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

bench: install ## time training against torchvision loops [ONLY=one row] [DATA=folder of JPEGs]
	$(PYTHON) benchmarks/training.py $${LB_ONLY:+"$$LB_ONLY"} $${LB_DATA:+--images "$$LB_DATA"}

gpu-budget: install ## count the bytes and kernels of a pass on an H100, with no GPU [ONLY=resnet-50]
	@tests/gpu/simulate $(PYTHON) tests/gpu/budget.py $${LB_ONLY:+--network "$$LB_ONLY"}

gpu-bundle: ## download into .wheels/ what gpu-check needs on a machine with torch, Python 3.12 and no network
	python3 tools/bundle_wheels.py download

# It uses python3 as it is, or with the wheels of gpu-bundle, if that is enough. Only otherwise does it need a network.
HAS_MODULES = python3 -c 'import pyarrow, pydantic, pytest, submitit, torchvision, typer' 2>/dev/null
gpu-check: ## test and time CUDA, NCCL and the fast paths, on one GPU in under ten minutes [SCALE=smoke rehearses]
	@python=python3; export PYTHONPATH="$$PWD/src$${PYTHONPATH:+:$$PYTHONPATH}"; \
	if ! $(HAS_MODULES); then \
		if test -d .wheels && wheels="$$(python3 tools/bundle_wheels.py unpack)" && PYTHONPATH="$$wheels:$$PYTHONPATH" $(HAS_MODULES); \
		then PYTHONPATH="$$wheels:$$PYTHONPATH"; \
		else $(MAKE) --no-print-directory install-dev && python=$(PYTHON) || exit; fi; \
	fi; \
	if test "$$LB_SCALE" = smoke; then set -- --tiny; fi; \
	"$$python" benchmarks/gpu_check.py --output "$${LB_RESULTS:-results}/benchmarks" $${LB_DATA:+--images "$$LB_DATA"} "$$@"

lock: install ## resolve pyproject.toml into requirements.lock
	$(PYTHON) -m pip install -q uv
	$(PYTHON) -m uv pip compile -q pyproject.toml --all-extras --python-version 3.11 --python-platform x86_64-manylinux_2_28 \
		--no-annotate --custom-compile-command 'make lock' -o requirements.lock

# The lock pins .venv. In the user's own environment, what is installed and fits stays, a site's torch above all.
install install-dev:
	@test -x $(PYTHON) || { python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "largebatch needs Python 3.11 or later as python3")' \
		&& python3 -m venv .venv; }
	@stamp="$(ENVIRONMENT)/.largebatch-$@"; wanted="$$PWD $$(cat pyproject.toml requirements.lock | cksum)"; \
	test "$$(cat "$$stamp" 2>/dev/null)" = "$$wanted" || { \
		echo "Installing largebatch into $(ENVIRONMENT) (torch is several GB)"; \
		$(PYTHON) -m pip install -q $(if $(ACTIVE),,-c requirements.lock) -e ".$(if $(filter install-dev,$@),[dev])" && \
		echo "$$wanted" > "$$stamp"; }
