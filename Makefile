# `make run` starts the app and `make test` runs every check. Both do all the set-up first.
# TORCH picks the version to install, as in: make test TORCH=torch==2.13.0
# EXTRAS adds optional parts, as in: make run EXTRAS=llama-cpp
VENV ?= .venv
TORCH ?= torch
EXTRAS ?=
BIN := $(VENV)/bin
C_FILES := $(wildcard kernels/cpu/*.c kernels/cpu/isa/*.c)
C_HEADERS := $(wildcard kernels/cpu/*.h kernels/cpu/*/*.h)
IS_RECENT := import sys, ensurepip; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11 python3.14; do \
	$$python -c '$(IS_RECENT)' 2>/dev/null && echo $$python && break; done)

.PHONY: run test test-smollm3 lint screenshots clean

run: $(VENV)/installed
	@$(BIN)/chatui $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-smollm3: $(VENV)/installed-dev
	$(BIN)/pytest tests/large/test_smollm3.py $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@include=$$($(BIN)/python -P -c 'import sysconfig; print(sysconfig.get_path("include"))'); \
	for file in $(C_FILES); do \
		echo "$(CC) -Werror $$file"; \
		$(CC) -c -O2 -std=gnu11 -Wall -Wextra -Wshadow -Wno-unused-parameter -Werror -isystem "$$include" \
			-o /dev/null $$file || exit 1; \
	done

$(BIN)/pip:
	@if [ -n "$(PYTHON)" ]; then $(PYTHON) -m venv $(VENV); \
	elif command -v uv >/dev/null; then uv venv --seed --python 3.12 $(VENV); \
	else \
		echo "chatui needs Python 3.11 or later, with its venv module. uv can fetch one. Install uv, then try again:"; \
		echo "    curl -LsSf https://astral.sh/uv/install.sh | sh"; \
		exit 1; \
	fi

$(VENV)/installed: pyproject.toml $(C_FILES) $(C_HEADERS) | $(BIN)/pip
	@echo "Installing chatui into $(VENV). The first time, this takes a few minutes."
	@$(BIN)/python -P scripts/install.py --torch '$(TORCH)' $(EXTRAS)
	@touch $@

$(VENV)/installed-dev: pyproject.toml $(C_FILES) $(C_HEADERS) | $(BIN)/pip
	@$(BIN)/python -P scripts/install.py --torch '$(TORCH)' dev $(EXTRAS)
	@touch $@ $(VENV)/installed

screenshots: $(VENV)/installed
	$(BIN)/python -P docs/make_screenshots.py

clean:
	rm -rf $(VENV) build dist *.egg-info kernels/cpu/*.so
