# Each target sets up the virtual environment first, if it is missing or outdated.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo test slow faults bench lint format constraints

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) --version || { echo "Install Python $$(cat .python-version), or name it: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/captionry demo

# In two processes, since Ray's start leaves a core idle. GOMP_SPINCOUNT keeps PyTorch's idle threads off the other's.
test: $(INSTALLED)
	GOMP_SPINCOUNT=2000 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

slow: $(INSTALLED)
	$(BIN)/pytest -m slow

faults: $(INSTALLED)
	$(BIN)/pytest -m faults

# DATA is Flickr8k's directory, if you have it. BENCH takes suites and options: make bench BENCH=--help
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(BENCH) $(if $(DATA),--data '$(DATA)')

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Pins what is installed. PyTorch pins its own GPU libraries, which differ from system to system.
constraints:
	echo "# The versions that the tests pass with. Written by 'make constraints'." > constraints.txt
	$(BIN)/python -m pip list --format=freeze --exclude-editable \
		| grep -Eiv '^(pip|setuptools|triton|nvidia[-_].*|cuda[-_].*)==' >> constraints.txt
