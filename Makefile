# Some of the tests' libraries have no build for a newer Python.
PYTHON ?= $(shell command -v python3.14 || echo python3)
BIN = .venv/bin
IS_RECENT = import sys; sys.exit(sys.version_info < (3, 14))

.PHONY: train test check

# make train FLAGS="--env-id Hopper-v5"
train: .venv/requirements.txt
	$(BIN)/python ppo_continuous_action.py $(FLAGS)

test: .venv/requirements-dev.txt
	$(BIN)/python -m pytest -n 2 --dist loadfile

check: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The copy of a requirements file in .venv records that it has been installed.
.venv/%.txt: %.txt requirements.txt
	@$(BIN)/python -c '$(IS_RECENT)' 2>/dev/null && test -x $(BIN)/pip || { \
	  $(PYTHON) -c '$(IS_RECENT)' || { echo "error: onefile-rl needs Python 3.14 or newer, and $(PYTHON) is not:" \
	    "name one, as in make train PYTHON=python3.14" >&2; exit 1; }; \
	  $(PYTHON) -m venv --clear .venv; }
	$(BIN)/python -m pip install -r $<
	cp $< $@
