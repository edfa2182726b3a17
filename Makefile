PYTHON ?= python3
WHEEL_PYTHON ?= $(PYTHON)
# adelie, a benchmark peer, needs NumPy 1.
ADELIE_PYTHON ?= python3.12
VENV_PYTHON := .venv/bin/python
PREPARE_ENVIRONMENT := $(PYTHON) scripts/prepare_environment.py
# These two variables slow NumPy down where they are set.
BENCHMARK_ENVIRONMENT := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE
# The environment's Python if its torch finds a GPU, and otherwise the machine's.
HAS_GPU := -c "import torch; assert torch.cuda.is_available()"
GPU_PYTHON ?= $(shell $(VENV_PYTHON) $(HAS_GPU) 2>/dev/null && echo $(VENV_PYTHON) || echo $(PYTHON))

.PHONY: train test lint wheel benchmark install-adelie gpu dev-environment

train:
	@$(PREPARE_ENVIRONMENT)
	@$(VENV_PYTHON) -m torchreg.train $(ARGS)

dev-environment:
	@$(PREPARE_ENVIRONMENT) dev

# The tests start many processes, which would each compile the package without cached bytecode.
test: dev-environment
	env -u PYTHONDONTWRITEBYTECODE $(VENV_PYTHON) -m pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: dev-environment
	$(VENV_PYTHON) -m ruff check .
	$(VENV_PYTHON) -m ruff format --check .
	$(VENV_PYTHON) -m mypy
	$(VENV_PYTHON) .venv/bin/lint-imports

wheel: dev-environment
	rm -rf build dist
	$(VENV_PYTHON) -m build --wheel
	scripts/check_wheel.sh $(WHEEL_PYTHON) "$(CURDIR)"/dist/*.whl "$(CURDIR)/constraints.txt"

benchmark:
	@$(PREPARE_ENVIRONMENT) dev bench
	$(BENCHMARK_ENVIRONMENT) $(VENV_PYTHON) -m benchmarks.compare $(ARGS)

# Installs nothing, since a machine with a GPU may have no network. To run it on the simulator:
#   make gpu GPU_PYTHON=".venv/bin/python tests/simulated_cuda.py" ARGS="--scale 0.004"
# The benchmarks run even if a test fails. Both have timeouts, which add up to eight minutes.
gpu:
	timeout 150 $(GPU_PYTHON) -m pytest -q --tb=short tests/cuda; test_status=$$?; \
	$(BENCHMARK_ENVIRONMENT) $(GPU_PYTHON) -m benchmarks.gpu $(ARGS) && exit $$test_status

install-adelie:
	$(ADELIE_PYTHON) -m venv --clear .venv-adelie
	.venv-adelie/bin/pip install -q adelie==1.1.52
