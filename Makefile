PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: setup demo test test-slow test-all test-stacks test-vllm test-trl test-gpu gpu-kit bench reach results docs lint format

# These test the CPU on any machine. With GPUs in sight, their recipes would take all of them, in bf16.
test test-slow test-all test-stacks test-trl reach: export CUDA_VISIBLE_DEVICES :=

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt hatch_build.py $(wildcard plugins/*/pyproject.toml)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: setup
	$(BIN)/trl-ext train quickstart --output_dir runs/quickstart-$$(date +%Y%m%d-%H%M%S)

test: setup
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: setup
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

test-all: setup
	$(BIN)/python -m pytest -q -n 2 --dist worksteal --all
	$(MAKE) test-stacks ARGS=--all

# accelerate imports DeepSpeed wherever it finds it, which would slow every other test. So it has a folder of its own.
DEEPSPEED := .venv/deepspeed
WITH_DEEPSPEED = PYTHONPATH=$(CURDIR)/$(DEEPSPEED)$${PYTHONPATH:+:$$PYTHONPATH}
$(DEEPSPEED)/.installed: $(INSTALLED)
	rm -rf $(DEEPSPEED)
	DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet -c constraints.txt --no-deps --target $(DEEPSPEED) \
		deepspeed einops hjson msgpack py-cpuinfo
	touch $@

test-stacks: $(DEEPSPEED)/.installed
	$(WITH_DEEPSPEED) $(BIN)/python -m pytest -q --stacks -m stacks tests/distributed tests/fast/test_head.py $(ARGS)

test-vllm: setup
	PYTHONPATH=$(CURDIR)/tests/helpers/real_vllm $(or $(VLLM_PYTHON),$(BIN)/python) -m pytest -q tests/rollouts/test_real_vllm.py

# Try another minor version of TRL, as in TRL=1.22, or else the newest. It gets a folder of its own, ahead of .venv.
TESTS ?= tests/training tests/rollouts plugins
OTHER_TRL := .venv/other-trl
test-trl: setup
	rm -rf $(OTHER_TRL)
	$(BIN)/python -m pip install --quiet --no-deps --target $(OTHER_TRL) "trl$(if $(TRL),==$(TRL).*)"
	ls -d $(OTHER_TRL)/trl-*
	PYTHONPATH=$(CURDIR)/$(OTHER_TRL) $(BIN)/python -m pytest -q -n 2 --dist worksteal $(TESTS)

# With several GPUs in sight, `train` would replace the tests' process with a launcher.
ON_ONE_GPU = visible=$${CUDA_VISIBLE_DEVICES:-0}; CUDA_VISIBLE_DEVICES=$${visible%%,*}
test-gpu: $(DEEPSPEED)/.installed
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(ON_ONE_GPU) $(WITH_DEEPSPEED) $(BIN)/python -m pytest -q $$($(BIN)/python -m benchmarks.speed.gpu.tests)
	$(WITH_DEEPSPEED) $(BIN)/python -m pytest -q --stacks tests/distributed/test_stacks.py

# What `bash tools/gpu.sh OUT_DIR` needs on a machine without a network, for the Python of that machine.
GPU_PYTHON ?= 3.12
gpu-kit: setup
	$(BIN)/python -m tools.gpu_kit $(GPU_PYTHON)

bench: setup
	-$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[bench]"
	$(BIN)/python -m benchmarks $(ARGS)

reach: $(DEEPSPEED)/.installed
	$(WITH_DEEPSPEED) $(BIN)/python -m benchmarks.reliability.reach

results: setup
	$(BIN)/python -m benchmarks.results $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy trl_ext tools $(wildcard plugins/*/trl_ext_* examples/*/trl_ext_*) hatch_build.py
	$(BIN)/lint-imports --no-cache

docs: setup
	$(BIN)/mkdocs build --strict

format: setup
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/python -m tools.pages
