PYTHON ?= python3
# Found before .venv joins PATH: on a GPU node this Python has the frameworks.
OWN_PYTHON := $(shell command -v $(PYTHON))
GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64
GPU_WHEELS ?= .gpu-wheels
GPU_REPORT ?= build/gpu-report.md
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

INSTALLED := .venv/installed
ENVIRONMENTS := $(BIN)/python tests/support/environments.py
# Each file shares its kernels and browser between its tests, so a file stays on one worker.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
LAB_SOURCES := $(shell find labextension/src labextension/style labextension/schema -type f) labextension/package.json

.PHONY: help lab test test-slow test-all gpu-wheels test-gpu lint format bench screenshots browser

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1\t\2/p' Makefile | expand -t 20

lab: $(INSTALLED) ## Open the tour in JupyterLab, on a simulated GPU if there is no real one
	PYTHONPATH=tests $(BIN)/python -m support.lab $(LAB_OPTIONS)

test: $(INSTALLED) browser ## Test the panel's units, then on TensorFlow 1 and 2, a real server and a real browser
	cd labextension && $(BIN)/npm test
	$(ENVIRONMENTS) tf2 tf1 py36
	$(PYTEST) -m "not slow and not real_gpu"

test-slow: $(INSTALLED) browser ## Test every other framework, qemu, JupyterHub and the installs, or only SLOW_TESTS
	$(ENVIRONMENTS) --all
	$(PYTEST) -m "slow and not real_gpu" $(SLOW_TESTS)

test-all: test test-slow ## Both of those

gpu-wheels: ## Fetch what test-gpu needs, for a node with no network
	"$(OWN_PYTHON)" tests/support/offline.py fetch "$(GPU_WHEELS)" $(GPU_PYTHON) $(GPU_ARCH)

test-gpu: ## Check nbgpu and the simulator's assumptions against a real NVIDIA card
	"$(OWN_PYTHON)" tests/support/offline.py check "$(GPU_WHEELS)" "$(GPU_REPORT)" $(GPU_OPTIONS)

lint: $(INSTALLED) ## Run the linters and type checkers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	cd labextension && $(BIN)/npm run lint

format: $(INSTALLED) ## Format Python and TypeScript
	$(BIN)/ruff format .
	cd labextension && $(BIN)/npx prettier --write .

bench: $(INSTALLED) browser ## Measure nbgpu beside its peers
	$(BIN)/python -m benchmarks.speed

screenshots: $(INSTALLED) browser ## Remake docs/images
	PYTHONPATH=tests $(BIN)/python -m browser.screenshots

browser: $(INSTALLED)
	@command -v "$${NBGPU_CHROMIUM:-chromium}" >/dev/null \
		|| $(BIN)/playwright install chromium \
		|| { [ "$$(id -u)" = 0 ] && apt-get update && apt-get install -y --no-install-recommends chromium; } \
		|| echo "No Chromium could be installed, so browser tests will be skipped."

# An editable install copies the lab extension's bundle, so a change to its sources needs another.
$(INSTALLED): pyproject.toml $(LAB_SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
