# Both environments live in .envs/ and are rebuilt when their file changes.
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))) $(MAMBA_EXE) $(CONDA_EXE))
ENV := $(CURDIR)/.envs/dinokit
HIPPYLIB_ENV := $(CURDIR)/.envs/hippylib
PARTS := cli data experiments operators optim pde

# $(call in,PREFIX) runs the rest of the line in that environment, with its output unbuffered.
in = $(CONDA) run $(if $(filter conda,$(notdir $(CONDA))),--no-capture-output) -p "$(1)"

define create
	@test -n "$(CONDA)" || { echo "Install micromamba, mamba or conda, or pass CONDA=/path/to/it."; exit 1; }
	rm -rf "$(1)"
	$(CONDA) env create --yes --quiet -p "$(1)" -f $<
	touch $@
endef

.PHONY: demo docs env env-hippylib lint test test-hippylib types

demo: env
	$(call in,$(ENV)) dinokit run --out runs/demo

test: lint types docs
	$(call in,$(ENV)) pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

test-hippylib: env .envs/hippylib/.torch
	FENICSX_DINOKIT='$(call in,$(ENV)) dinokit' \
		$(call in,$(HIPPYLIB_ENV)) pytest -o addopts=--import-mode=importlib tests/hippylib

# From scratch each time: an incremental build would not repeat the warnings of unchanged pages.
docs: env
	rm -rf build/docs
	$(call in,$(ENV)) sphinx-build --fail-on-warning --quiet docs build/docs
	@echo "Open build/docs/index.html"

lint: env
	$(call in,$(ENV)) ruff check .
	$(call in,$(ENV)) ruff format --check .

# mypy does not follow pyproject.toml's folder map, so links give it the installed layout.
types: env
	mkdir -p build/typecheck/dinokit
	for part in $(PARTS); do ln -sfn ../../../$$part build/typecheck/dinokit/$$part; done
	MYPYPATH=build/typecheck $(call in,$(ENV)) mypy -p dinokit

env: .envs/dinokit/.installed
env-hippylib: .envs/hippylib/.installed

.envs/dinokit/.created: environment.yml
	$(call create,$(ENV))

.envs/hippylib/.created: environment-hippylib.yml
	$(call create,$(HIPPYLIB_ENV))

# Only inference needs torch there, and conda-forge has no recent one beside legacy FEniCS.
.envs/hippylib/.torch: .envs/hippylib/.installed
	"$(@D)/bin/python" -m pip install --quiet torch
	touch $@

.envs/%/.installed: .envs/%/.created pyproject.toml
	"$(@D)/bin/python" -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
