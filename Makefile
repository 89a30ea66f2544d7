# `make demo` and `make test` need only Rust, Python 3.10+ and make. Both work from the installed wheel.
PYTHON ?= python3
VENV ?= .venv
RUN = PATH="$(abspath $(VENV))/bin:$$PATH"
INSTALL = .venv/bin/python -m pip install --quiet
GROUP = dev
# wheels/backend.py wraps maturin's.
export MATURIN_NO_MISSING_BUILD_BACKEND_WARNING = 1

.PHONY: demo test test-rust test-python test-cluster lint bench .venv

demo: GROUP = demo
demo: $(VENV)
	$(RUN) python examples/execute.py examples/quickstart.ipynb

test: test-python test-rust

test-rust:
	cargo test --workspace --locked --release $(CARGO_FLAGS) --config .cargo/test.toml

# The tests wait about as long as they compute, so three files at once keep two cores busy.
JOBS ?= 3
# The other folders of tests/ need root or more tools, and have rules of their own.
SUITES = core compatibility worker steps faults guards notebook parity transfer looks ipyparallel_compat cloud
test-python: $(VENV) $(VENV)/ipywidgets-7
	$(RUN) python -m pytest --numprocesses $(JOBS) --dist loadfile $(PYTEST_FLAGS) $(wildcard $(addprefix tests/,$(SUITES)))

# Colab's version.
$(VENV)/ipywidgets-7: | $(VENV)
	$(RUN) python -m pip install --quiet --no-deps --target $@ ipywidgets==7.7.1 ipython_genutils

test-cluster: test-kubernetes test-ssh

lint: $(VENV)
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked --release $(CARGO_FLAGS) -- -D warnings
	$(RUN) ruff format --check .
	$(RUN) ruff check .
	$(RUN) mypy

bench: GROUP = bench
bench: $(VENV)
	$(RUN) python tests/bench/main.py $(BENCH_FLAGS)

.venv/.tools:
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1" "maturin>=1.9,<2"
	touch $@

.venv/.group-%: .venv/.tools pyproject.toml
	$(INSTALL) --group $*
	touch $@

SOURCES = $(shell find Cargo.* pyproject.toml base wire client slice controller engine serve kernel deploy k8s cloud cli notebook-ext \
	-name __pycache__ -prune -o -type f -print)
.venv/.wheel: .venv/.tools $(SOURCES)
	rm -rf dist
	.venv/bin/maturin build --release $(CARGO_FLAGS) --out dist
	$(INSTALL) --force-reinstall --no-deps dist/*.whl
	$(INSTALL) dist/*.whl
	touch $@

.venv: .venv/.wheel
	@$(MAKE) --no-print-directory --silent .venv/.group-$(GROUP)

include $(wildcard tests/*/rules.mk wheels/rules.mk)
