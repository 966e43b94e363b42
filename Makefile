# Needs only Python 3.11 or later, and make. Everything is installed into .venv.
PYTHON ?= python3
EXPERIMENT ?= CartPole-v1
BIN := .venv/bin
# SlipCover costs next to no time, where a tracer costs half as much again. It changes a function's
# bytecode, so it must leave out the files whose bytecode numba compiles, and the hooks that Ray
# pickles with their bytecode.
COMPILED = $(shell grep -rlE --include='*.py' '@kernel|^(from|import) numba' pipeline | paste -sd, -)
PICKLED = pipeline/rollyard/rllib/builtin/hooks.py
SLIPCOVER = -m slipcover --source pipeline/rollyard --omit $(COMPILED),$(PICKLED) \
	--skip-covered --missing-width 40

.PHONY: train test test-slow lint docs benchmark gpu-check constraints

train: .venv/can-train
	$(BIN)/rollyard train $(EXPERIMENT) $(ARGS)

test: .venv/installed
	$(BIN)/python $(if $(COVERAGE),$(SLIPCOVER)) -m pytest -m "not slow" -n 2 $(ARGS)

# Many slow tests wait for a timeout or a server, so a third process keeps two cores busy.
test-slow: .venv/installed
	$(BIN)/pytest -m slow -n 3

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/lint-imports .ci/circles.toml

docs: .venv/installed
	$(BIN)/python -m tests.params_page

benchmark: .venv/installed
	$(BIN)/pip install --quiet -c constraints.txt -e ".[benchmark]"
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.language_speed

# It installs nothing, so that it runs on a GPU machine that has only torch, numpy, numba and
# lazy-loader.
gpu-check:
	PYTHONPATH=pipeline $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(ARGS)

# Record what is installed as the tested versions, without build labels such as +cpu.
constraints:
	{ echo "# The versions that the tests pass with. Written by \`make constraints\`."; \
	  $(BIN)/pip freeze --exclude-editable | sed 's/+.*//'; } > constraints.txt

# Training needs none of the extras, some of which have no wheel for every platform.
.venv/can-train: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/installed: .venv/can-train
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
