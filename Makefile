# Settings are make arguments or variables: make image MODEL=resnet50 BATCH_SIZE=8.
# JSON=1 and VERBOSE=1 set those flags; ARGS holds further words for the command.

# Arguments reach torchcrate through the environment, exactly as typed: neither make nor a shell expands them.
arguments := $(strip $(foreach name,$(.VARIABLES),$(if $(filter command,$(origin $(name))),$(name))))
$(foreach name,$(arguments),$(eval override $(name) := $$(value $(name)))$(eval export $(name)))
export TORCHCRATE_MAKE_ARGUMENTS := $(arguments)
MAKEOVERRIDES :=
MAKEFLAGS += --no-print-directory --no-builtin-rules

given = $(if $(and $(filter $(1),$(arguments)),$(strip $(value $(1)))),$(2) "$$$(1)")
flags = $(if $(filter-out 0,$(value JSON)),--json) $(if $(filter-out 0,$(value VERBOSE)),--verbose)
torchcrate = @set -f; exec .venv/bin/torchcrate $@ $(flags) $(call given,CONFIG,--config) $$ARGS
pytest = @set -f; PATH="$$PWD/.venv/tools/bin:$$PATH" exec .venv/bin/python -m pytest $(workers) $$ARGS
# tests/schedule.py shares the tests out. ARGS=-n0 runs them in one process.
workers :=
test test-quick: workers := -n 2 --dist loadgroup --no-loadscope-reorder
venv := .venv/.installed
dev := .venv/.installed-dev
quick := not (slow or engine or cluster or gpu)

.PHONY: help setup engine export render image smoke lock predict serve run push inspect save manifests deploy \
	undeploy compare bench tune doctor clean lint test test-quick test-oldest test-cluster test-gpu \
	gpu-wheels gpu-report benchmark requirements

help:
	@awk -F ':.*## ' '/^[a-z].*## / { printf "make %-20s %s\n", $$1, $$2 }' Makefile

setup: engine ## Make .venv, and find, start or install a container engine

$(venv): requirements.lock pyproject.toml
	@scripts/setup/venv.sh >&2

$(dev): requirements-dev.lock $(venv)
	@scripts/setup/venv.sh dev >&2

engine: $(venv)
	@scripts/setup/engine.sh >&2

image run push: engine ## MODEL=...: build and verify the image; serve it here; push it to REGISTRY
	$(torchcrate)

lock save: engine ## MODEL=...: pin base, wheels and weights; write the image to an archive
	$(torchcrate)

bench tune export: $(venv) ## MODEL=...: time the formats; find the best batch size; save the model file
	$(torchcrate)

render: $(venv) ## MODEL=... [CONTEXT=folder]: print the Dockerfile, and write its build context
	$(torchcrate) $(call given,CONTEXT,--context)

manifests deploy: $(if $(call given,IMAGE),$(venv),engine) ## MODEL=... REGISTRY=...: print or apply the YAML
	$(torchcrate) $(call given,CONTEXT,--kube-context)

undeploy: $(venv) ## MODEL=...: remove what deploy made
	$(torchcrate) $(call given,CONTEXT,--kube-context)

doctor clean: $(venv) ## Check this machine; free torchcrate's caches
	$(torchcrate)

smoke: engine ## IMAGE=...: run an image's self-check; ON_CLUSTER=1 runs it in the cluster
	$(torchcrate) $(call given,IMAGE)

# As for deploy. A variable, since the flag is refused without ON_CLUSTER.
ifneq ($(call given,CONTEXT),)
smoke push: export TORCHCRATE_KUBE_CONTEXT := $(value CONTEXT)
endif

inspect: $(venv) ## IMAGE=...: show what an image holds
	$(torchcrate) $(call given,IMAGE)

predict: $(venv) ## FOLDER=... PICTURE=...: predict with no container
	$(torchcrate)

serve: $(venv) ## FOLDER=... [PORT=...]: serve with no container
	$(torchcrate)

compare: $(venv) ## A=... B=... [PICTURES=folder]: show what differs in weights, settings or answers
	$(torchcrate)

lint: $(dev) ## ruff, mypy and the import rules
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy -p torchcrate.builder -p torchcrate.serving -p torchcrate.preprocessing
	.venv/bin/mypy scripts
	.venv/bin/lint-imports

test: engine $(dev) ## All tests that need no cluster or GPU; builds a real image
	@scripts/setup/test_tools.sh >&2
	$(pytest)

test-quick: $(dev) ## The tests that need no engine and no download
	$(pytest) -m "$(quick)"

test-oldest: $(venv) ## The quick tests, on the oldest torch and the newest Python that are supported
	@scripts/setup/oldest.sh .venv/oldest >&2
	@set -f; unset PYTHONDONTWRITEBYTECODE; exec .venv/oldest/bin/python -m pytest $$ARGS -m "$(quick)"

test-cluster: engine $(dev) ## Deploy to a throwaway Kubernetes cluster
	@set -f; exec scripts/cluster/run.sh $$ARGS

test-gpu: $(dev) ## The checks that need an NVIDIA GPU
	$(pytest) -m gpu

gpu-wheels: $(venv) ## Gather what the GPU report needs on an offline machine
	@set -f; exec .venv/bin/python -m scripts.gpu.wheels $$ARGS

gpu-report: $(dev) ## Run the GPU checks that need no engine, and the GPU benchmark, into one report
	@set -f; exec .venv/bin/python -m scripts.gpu.report $$ARGS

benchmark: $(dev) ## Measure against a hand-written pipeline and other servers
	@set -f; exec .venv/bin/python -m scripts.benchmark $$ARGS

compile = .venv/bin/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate

requirements: $(venv) ## Update the lock files after a change to pyproject.toml
	$(compile) pyproject.toml --all-extras --group setup --output-file requirements.lock
	$(compile) --group dev --constraints requirements.lock --output-file requirements-dev.lock \
		$$(sed -n 's/^\([a-z][^=]*\)==.*/--no-emit-package=\1/p' requirements.lock)
	$(compile) --group clients --output-file requirements-clients.lock
