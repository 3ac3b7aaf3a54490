PYTHON ?= python3
ARGS ?= --env-id Walker2d-v4

.PHONY: train test check

train: .venv/installed
	.venv/bin/python vg_ppo_continuous.py $(ARGS)

test: .venv/installed
	.venv/bin/python -m pytest -n 2

check: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet -r requirements.txt
	touch $@
