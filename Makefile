# Each target sets up what it needs in .venv. To use an environment that already has
# everything, with no set-up and no network, name it: make test-gpu PYTHON=python3
# ARGS goes to the tool that a target runs: make test ARGS="-k writer"
# FAMILY keeps the tests that name one family: make test FAMILY=solve_tril

ifeq ($(origin PYTHON),command line)
GENERATOR :=
DEV :=
BENCH :=
else
PYTHON := .venv/bin/python
GENERATOR := .venv/ready-generator
DEV := .venv/ready-dev
BENCH := .venv/ready-bench
endif

KERNFIT := $(PYTHON) -m kernfit
# The tests start many interpreters, which would each compile the same modules anew.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(PYTHON) -m pytest -n auto --maxprocesses 16 --dist worksteal
PYTEST += $(if $(FAMILY),--family $(FAMILY))
QUICK := tests/specializer --deselect tests/specializer/test_soundness.py \
	$(patsubst %,tests/generator/test_%.py,config order) \
	$(patsubst %,tests/runtime/test_%.py,bad_calls contract in_place private_names) \
	$(patsubst %,tests/families/test_%.py,cases cases_memory declarations references states)
SAMPLED_TARGETS := sm_80 sm_89 sm_100 gfx942
ALL_TARGETS := $(SAMPLED_TARGETS) sm_86 sm_120
# These share their kernels, which are slow to compile: each is compiled for one call.
CHUNKED := gated_delta_rule gated_attention ssd gated_delta_mixer ssd_mixer
ONE_CALL := $(KERNFIT) verify --compile-only --cases 99 --once
OTHERS := $(filter-out $(CHUNKED),$(patsubst templates/%/family.py,%,$(wildcard templates/*/family.py)))
OTHER_TRITONS := 3.7.1 3.8.0
NEWEST_TRITON := 3.9.0
ON = PYTHONPATH="$(CURDIR)/.venv/triton-$(1)"
OLDEST_TRANSFORMERS := 5.17.0
OLDEST := .venv/transformers-$(OLDEST_TRANSFORMERS)

.PHONY: help gen check test test-quick test-soundness test-gpu test-newest test-tritons test-oldest test-engines test-vllm-gpu lint compile bench setup gpu
.NOTPARALLEL:

help:  ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-14s %s\n", $$1, $$2}' Makefile

gen: $(GENERATOR)  ## Write generated/ from kernels.toml and templates/
	$(KERNFIT) gen $(ARGS)

check: $(GENERATOR)  ## Fail if generated/ is not what `make gen` would write
	$(KERNFIT) gen --check $(ARGS)

test: $(DEV)  ## Run the tests: on a GPU if there is one, else in Triton's interpreter
	$(PYTEST) -m "not compiles" --ignore tests/specializer/test_soundness.py $(ARGS)

test-quick: $(DEV)  ## The tests that take a minute together
	$(PYTEST) $(QUICK) $(ARGS)

test-soundness: export SOUNDNESS_EXAMPLES ?= 300
test-soundness: export SOUNDNESS_SEED ?= 1
test-soundness: $(DEV)  ## Hold the specializer to plain Triton on 300 random programs
	$(PYTEST) tests/specializer/test_soundness.py $(ARGS)

test-gpu: gpu  ## Run the tests on a GPU, and fail without one
	$(PYTEST) $(ARGS)

test-newest: test-triton-$(NEWEST_TRITON)  ## A shorter run on the newest supported Triton
	$(call ON,$(NEWEST_TRITON)) $(PYTEST) tests/families/test_cases.py
	$(call ON,$(NEWEST_TRITON)) $(KERNFIT) verify mul_sum
	$(call ON,$(NEWEST_TRITON)) $(KERNFIT) verify --compile-only --target sm_90 --every 12 --cases 40 --once $(OTHERS) gated_delta_rule

test-tritons: $(OTHER_TRITONS:%=test-triton-%)  ## A sample on each Triton in between

# Our use of its private names, the mixers interpreted, and a few kernels compiled and launched.
test-triton-%: $(DEV) .venv/triton-%/triton
	$(call ON,$*) $(PYTHON) -c 'import triton; assert triton.__version__ == "$*"'
	$(call ON,$*) $(PYTEST) $(patsubst %,tests/runtime/test_%.py,private_names interpreter launchers) \
		tests/commands/test_verify_gluon.py tests/models/test_architectures.py::test_logits_and_gradients

test-oldest: $(DEV) $(OLDEST)/transformers  ## The models' tests on the oldest supported transformers
	PYTHONPATH="$(CURDIR)/$(OLDEST)" $(PYTEST) -p no:huggingface_hub \
		$(patsubst %,tests/models/test_%.py,architectures surroundings init_model kin probe unfused) tests/distributed/test_long_rows.py

test-engines: test-engine-vllm test-engine-sglang  ## The plug-ins, under the engines' own Python

test-engine-%: $(DEV) .venv/engine-%/ready
	CUDA_VISIBLE_DEVICES= PYTHONPATH="$(CURDIR)/.venv/engine-$*" $(PYTEST) tests/engines/$* $(ARGS)

test-vllm-gpu: gpu  ## The whole of an installed vLLM on a GPU, with and without the plug-in
	$(PYTEST) -n0 -rP tests/engines/vllm_gpu $(ARGS)

lint: $(DEV)  ## ruff and black on everything; mypy and import-linter on the source
	$(PYTHON) -m ruff check .
	$(PYTHON) -m black --check --quiet --diff .
	$(PYTHON) tools/typecheck.py

compile: $(DEV)  ## Compile every variant for sm_90, and a sample for the other targets
ifdef ARGS
	$(KERNFIT) verify --compile-only --target sm_90 --cases 12 $(ARGS)
	$(KERNFIT) verify --compile-only $(ALL_TARGETS:%=--target %) --every 6 --cases 40 --once $(ARGS)
else
	$(KERNFIT) verify --compile-only --target sm_90 --cases 12 $(OTHERS)
	$(KERNFIT) verify --compile-only --target sm_90 --cases 40 --once $(CHUNKED)
	$(KERNFIT) verify --compile-only $(SAMPLED_TARGETS:%=--target %) --every 6 --cases 40 --once $(OTHERS)
	$(ONE_CALL) --target sm_80 --every 3 gated_delta_mixer
	$(ONE_CALL) --target sm_86 ssd
	$(ONE_CALL) --target sm_89 --every 3 gated_delta_rule
	$(ONE_CALL) --target sm_100 gated_attention
	$(ONE_CALL) --target sm_120 ssd_mixer
	$(ONE_CALL) --target gfx942 gated_attention
	$(PYTEST) -m compiles tests/runtime tests/families/test_pipelined_gradients.py $(patsubst %,tests/commands/test_%.py,installing verify_gluon)
endif

bench: gpu $(BENCH)  ## Compare with other libraries on this GPU
	$(PYTHON) -m benchmarks.compare $(ARGS)

setup: $(DEV)  ## Only set up .venv

gpu: $(DEV)
	@$(PYTHON) -c 'import sys; from kernfit.harness.workers import has_gpu; \
	has_gpu() or sys.exit("error: this target needs a GPU, and torch sees none (or TRITON_INTERPRET is set)")'

.venv/ready-dev: .venv/ready-generator
.venv/ready-bench: .venv/ready-dev
.venv/ready-%: pyproject.toml tools/environment.py
	python3 tools/environment.py $*
	@touch $@

.PRECIOUS: .venv/triton-%/triton
.venv/triton-%/triton:
	$(PYTHON) -m pip install --quiet --no-deps --target .venv/triton-$* triton==$*

# Each list names all that its engine imports here, so that none brings in CUDA.
.PRECIOUS: .venv/engine-%/ready
.venv/engine-%/ready: tests/engines/%/requirements.txt | $(DEV)
	rm -rf $(@D)
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --target $(@D) -r $<
	@touch $@

$(OLDEST)/transformers:
	$(PYTHON) -m pip install --quiet --no-warn-conflicts --target $(OLDEST) 'huggingface_hub<2'
	$(PYTHON) -m pip install --quiet --no-deps --target $(OLDEST) transformers==$(OLDEST_TRANSFORMERS)
