PYTHON ?= python3
BIN = .venv/bin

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
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r $<
	cp $< $@
