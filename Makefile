PYTHON ?= python3
DEMO := .venv-demo
TEST := .venv
# Triton is a large download, and of no use to the demo without NVIDIA's driver.
DEMO_EXTRAS := hub,webgpu$(shell command -v nvidia-smi >/dev/null && echo ,cuda)

.PHONY: demo test lint

demo: $(DEMO)/ready
	$(DEMO)/bin/python examples/similarity.py

test: lint examples/transformers-js/node_modules/ready
	$(TEST)/bin/pytest -n 2 --dist worksteal

lint: $(TEST)/ready node_modules/ready
	$(TEST)/bin/ruff check
	$(TEST)/bin/ruff format --check
	$(TEST)/bin/mypy
	$(TEST)/bin/lint-imports
	npm run --silent lint

node_modules/ready examples/transformers-js/node_modules/ready: %node_modules/ready: %package-lock.json
	cd ./$* && npm ci --silent --ignore-scripts
	touch $@

$(DEMO)/ready: WANTED = --editable '.[$(DEMO_EXTRAS)]' --group demo
$(TEST)/ready: WANTED = --editable '.[cuda,genai,hub,ray,webgpu]' --group test
$(DEMO)/ready $(TEST)/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'pip>=25.1'
	$(@D)/bin/python -m pip install --quiet $(WANTED)
	touch $@

include tests/platforms/emulators.mk
