# Needs only Rust, a C compiler and Python 3.10 or later. Python packages go into $(VENV), and
# `tests/tools` installs what the viewer's checks need.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
UV := $(BIN)/uv
FUZZ ?= pickle json html capture records text log
SECONDS ?= 600
PROFILE ?= release
BENCHMARKS ?= read_snapshot scale many_ranks tune record_cpu record_cuda step gc_pause gc_ranks view live dry_run

.PHONY: site test-slow test-gpu test-hardware demo test test-rust lint lint-rust lint-rest install wheel bench fuzz soak stress test-healthy test-cures test-frameworks test-pythons fidelity lock clean

demo: install
	$(BIN)/memgauge run examples/train.py

# The `dev` wheel builds in a fraction of the time, and checks overflows. `PROFILE=release` tests the other.
test: PROFILE = dev
test:
	$(MAKE) --jobs --output-sync --no-print-directory PROFILE=$(PROFILE) test-rust lint-rest install
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m "not slow"

test-slow: install
	$(BIN)/pytest -n 2 -m slow

test-rust: lint-rust
	cargo test --locked --workspace --tests --exclude memgauge-python --exclude memgauge-fuzz

lint: lint-rust lint-rest

lint-rust:
	cargo fmt --all --check
	PYO3_PYTHON=$(PYTHON) cargo clippy --locked --workspace --all-targets -- -D warnings

lint-rest: $(VENV)/ready viewer/node_modules/ready
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports --no-cache
	npm run --prefix viewer --silent lint
	$(MAKE) --no-print-directory site

site: $(VENV)/ready
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --site-dir target/site

# The demo and the tests use the wheel itself, as a user would.
install: wheel
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode --reinstall --no-deps dist/*.whl

wheel: $(VENV)/ready
	rm -rf dist
	$(BIN)/maturin build --locked --profile $(PROFILE) --interpreter $(BIN)/python --out dist

bench: install viewer/node_modules/ready
	for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python benchmarks/$$name.py || exit; done

# Needs cargo-fuzz. The parsers have no `unsafe`, so no sanitizer is used, but overflows are checked.
fuzz: $(VENV)/ready
	$(BIN)/python fuzz/seeds.py
	for target in $(FUZZ); do cargo fuzz run --sanitizer none --debug-assertions --features libfuzzer-sys \
		$$target -- -max_total_time=$(SECONDS) -timeout=10 || exit; done

soak: install
	MEMGAUGE_SOAK=1 $(BIN)/pytest -s tests/test_soak.py

stress: install
	MEMGAUGE_STRESS_SEEDS=200 $(BIN)/pytest -n 2 tests/test_stress.py

test-healthy: install
	MEMGAUGE_ALL_HEALTHY_JOBS=1 $(BIN)/pytest -n 2 tests/test_healthy_jobs.py

test-cures: install
	MEMGAUGE_ALL_CURES=1 $(BIN)/pytest -n 2 -rP tests/test_advise.py tests/test_fit.py

# Needs a real GPU.
test-gpu: install
	MEMGAUGE_REAL_GPU=1 $(BIN)/pytest

test-hardware: install
	MEMGAUGE_ALL_HARDWARE_JOBS=1 $(BIN)/pytest tests/test_hardware.py

# NeMo and Megatron Core need an older torch than the others. Cosmos and MindSpeed-MM are tested if
# COSMOS_PREDICT2, COSMOS_PREDICT25 and MINDSPEED_MM name the folders of their sources.
test-frameworks: export MEMGAUGE_FRAMEWORKS = 1
test-frameworks: wheel
	UV=$(UV) NAME=trainers ALSO="-r tests/frameworks/trainers.txt" \
		TESTS="tests/test_dry_run_frameworks.py -k not(megatron)" tests/on-pythons $(PYTHON)
	UV=$(UV) NAME=nemo ALSO="-r tests/frameworks/nemo.txt" \
		TESTS="tests/test_in_frameworks.py tests/test_dry_run_frameworks.py::test_megatron_reports_every_stage" \
		tests/on-pythons $(PYTHON)

# FIGURES chooses some of the published figures, by parts of their names.
fidelity: wheel
	$(BIN)/python fidelity/run.py $(FIGURES)

# Other versions of Python and torch: see docs/development.md.
test-pythons: wheel
	UV=$(UV) tests/on-pythons $(PYTHONS)

lock: $(VENV)/ready
	$(UV) pip compile --quiet --universal --python-version 3.10 --no-header --no-annotate \
		requirements-dev.in --output-file requirements-dev.txt

clean:
	rm -rf $(VENV) .venvs dist target memgauge-out viewer/node_modules

# Every test process imports torch, so it is compiled once here. Code that no test imports is left out.
$(VENV)/ready: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$$(grep '^uv==' requirements-dev.txt)"
	$(UV) pip install --quiet --python $(BIN)/python --requirements requirements-dev.txt
	-$(BIN)/python -m compileall -qq -j0 -x '/(tests?|testing|transformers/models/(?!auto|llama)[^/]*)/' $(VENV)/lib
	touch $@

viewer/node_modules/ready: viewer/package-lock.json | $(VENV)/ready
	tests/tools $(BIN)
	touch $@
