PYTHON ?= python3
# cel-expr-python has no build for a later one.
NEWEST_PYTHON := 3.14
VENV := .venv
BIN := $(VENV)/bin
WORKERS ?= $(shell echo $$((2 * $$(nproc) + 1)))
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# Without a cache of bytecode, every worker and command compiles the source again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(PATH):$(CURDIR)/.tools/nats/usr/sbin:$(CURDIR)/.tools/kubernetes/bin:$(CURDIR)/.tools/helm/bin:/usr/sbin

.PHONY: bench demo test test-fast test-newer-servers test-newest-python test-slow test-vm test-kubelet lint nats-server kubernetes schema manifests

demo: $(VENV)/installed
	@$(BIN)/gpu-watchdog demo

test-fast: $(VENV)/installed-dev
	$(BIN)/pytest --numprocesses auto --hypothesis-profile quick -m "not processes and not slow" $(ARGS)

# These mostly wait, so there are more workers than cores.
test: $(VENV)/installed-dev nats-server .tools/debian13
	$(BIN)/pytest --numprocesses $(WORKERS) -m "not slow" $(ARGS)

test-newer-servers: $(VENV)/installed-dev .tools/debian13
	TEST_SERVERS=newer $(BIN)/pytest --numprocesses $(WORKERS) -m "newer_servers and not slow" $(ARGS)

test-newest-python: .tools/python$(NEWEST_PYTHON)
	if [ -d $< ]; then $(MAKE) test-fast PYTHON=$</bin/python VENV=$<-venv; fi

test-slow: $(VENV)/installed-dev nats-server
	$(BIN)/pytest --numprocesses 2 -m slow $(ARGS)

test-vm: $(VENV)/installed-dev
	tests/vm/boot.sh .tools/vm

test-kubelet: $(VENV)/installed-dev kubernetes .tools/debian13
	tests/kubelet/run.sh .tools/kubelet

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-dev nats-server kubernetes .tools/debian13 .tools/nvitop
	PYTHONPATH=tests $(BIN)/python benchmarks/run.py $(ARGS)

.tools/nvitop:
	$(PYTHON) -m venv $@ && $@/bin/pip install --quiet nvitop==1.7.2 || { rm -rf $@; false; }

schema: $(VENV)/installed
	$(BIN)/python -m gpu_watchdog.cli.schemas docs

manifests: schema .tools/helm/bin/helm
	$(BIN)/python deploy/generate.py

nats-server:
	@command -v nats-server >/dev/null || sh tests/support/unpack-nats-server.sh .tools/nats \
		|| echo "Could not get nats-server; the tests that need it will be skipped."

.tools/debian13:
	@sh tests/support/unpack-debian13.sh $@ nats-server slurmctld slurmd slurm-client \
		|| echo "Could not get Debian 13's NATS and Slurm; the tests that need them will be skipped."

.tools/python$(NEWEST_PYTHON):
	@micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge python=$(NEWEST_PYTHON) \
		|| { rm -rf $@; echo "Could not get Python $(NEWEST_PYTHON), so no test runs on it."; [ -z "$$CI" ]; }

kubernetes: .tools/kubernetes/bin/kube-apiserver .tools/helm/bin/helm

.tools/helm/bin/helm:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/helm --channel conda-forge kubernetes-helm

.tools/kubernetes/bin/kube-apiserver:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/kubernetes --channel conda-forge \
		kubernetes-server kubernetes-client etcd

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/installed
