# Each target makes the virtual environment that it needs, and installs the checkout into it.
PYTHON ?= python3
BUILD_TOOLS = scikit-build-core nanobind numpy cmake ninja
# Packages are installed without bytecode, which is quicker if what is then imported may keep its own.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint docs bench fuzz clean FORCE

run: .venv-run/batchline
	.venv-run/bin/python examples/quickstart.py

test: lint
	.venv-test/bin/pytest -q -n 2 --dist loadfile $(ARGS)

lint: .venv-test/batchline
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

docs: .venv-docs/ready
	NO_MKDOCS_2_WARNING=1 .venv-docs/bin/mkdocs build
	@echo "To read it with search: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/site"

bench: .venv-bench/batchline
	.venv-bench/bin/python benchmarks/run_all.py $(ARGS)

fuzz: .venv-test/batchline
	.venv-test/bin/python tests/fuzz.py --sanitize --seconds 120

clean:
	rm -rf .venv-* build

.venv-run/ready: examples/requirements.txt
.venv-test/ready: tests/requirements.txt docs/requirements.txt
.venv-bench/ready: benchmarks/requirements.txt

.venv-run/ready .venv-test/ready .venv-bench/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q --upgrade pip
	$(@D)/bin/pip install -q --no-compile $(BUILD_TOOLS) -r $<
	touch $@

.venv-docs/ready: docs/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --no-compile -r $<
	touch $@

.venv-%/batchline: .venv-%/ready FORCE
	PATH="$(CURDIR)/$(@D)/bin:$$PATH" $(@D)/bin/pip install -q --no-build-isolation -C build-dir=build/$* .
