PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
SCHEMES := technical,directional,anatomical,biological,irma

.PHONY: install demo test test-slow test-emulated test-gpu lint api soak bench bench-scale ablation techniques transfer curation

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/irmanet train -m experiment=quick scheme=$(SCHEMES)

test: install
	$(BIN)/pytest --numprocesses=2 --dist=worksteal -m 'not slow and not soak'

# The tests that take long, train in further processes, or start a server or a browser.
test-slow: install
	$(BIN)/pytest --numprocesses=2 --dist=worksteal -m 'slow and not soak'

# The GPU's tests on an emulated card. The plugin must load before torch, so this is a process of its own.
test-emulated: install
	$(BIN)/python -m pytest -p tests.emulated.plugin -m 'gpu and not soak'

test-gpu: install
	IRMANET_TEST_GPU=1 $(BIN)/pytest -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The API reference, from the docstrings.
api: install
	$(BIN)/python docs/make_api.py

soak: install
	$(BIN)/pytest --numprocesses=2 -m soak
	$(BIN)/python -m benchmarks.soak

# irmanet beside its peers. With IRMA=DIR, `fastai` and `best` train on real images.
bench: install
	$(BIN)/pip install --editable '.[peers]'
	$(BIN)/python -m benchmarks ops training batches sweep dicom best fastai settings $(if $(IRMA),--irma "$(IRMA)")

# At IRMA's size and at a hospital's. It takes over an hour on two cores, and 25 GB of disk.
bench-scale: install
	$(BIN)/python -m benchmarks full_size tenfold search shards memory forest table

# DATA holds irma-sample, unifesp and fracatlas, as for transfer. Each takes about half an hour on one core.
ablation: install
	$(BIN)/python -m benchmarks.ablation "$(DATA)"

# DATA holds irma-sample and knees. This trains 22 small networks, in about half an hour on one core.
techniques: install
	$(BIN)/python -m benchmarks.techniques "$(DATA)"

transfer: install
	$(BIN)/python -m benchmarks.transfer "$(DATA)"

curation: install
	$(BIN)/pip install --editable '.[peers]'
	$(BIN)/python -m benchmarks.curation "$(DATA)"
	$(BIN)/python -m benchmarks.curation_scale
