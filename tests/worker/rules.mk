# The worker's tests, with the hosts on the oldest and on the newest versions that it supports. Each Python comes from
# pyenv or the PATH, or else from micromamba.

WORKER_PYTHON_oldest := 3.10
WORKER_PACKAGES_oldest := 'ipython==8.0.*' jax==0.6.2 jaxlib==0.6.2 flax optax orbax-checkpoint==0.11.19 uvloop
WORKER_PYTHON_newest := 3.13
WORKER_PACKAGES_newest := ipython jax optax uvloop
# Flax trails JAX's releases. `make test` has it, with the newest JAX that it supports.
WORKER_TESTS_newest := -k 'not flax and not nnx'

.PHONY: test-worker-versions test-worker-oldest test-worker-newest
test-worker-versions: test-worker-oldest test-worker-newest

test-worker-oldest test-worker-newest: test-worker-%: $(VENV) target/worker-%/.ready
	target/worker-$*/bin/python -m pip install --quiet --no-compile --upgrade $(WORKER_PACKAGES_$*) cloudpickle ipywidgets
	TPUKERNEL_TEST_PYTHON=$(abspath target/worker-$*)/bin/python $(RUN) python -m pytest $(PYTEST_FLAGS) \
	  $(WORKER_TESTS_$*) tests/worker tests/steps tests/looks/test_memory_and_speed.py

target/worker-%/.ready: tests/worker/rules.mk
	@version=$(WORKER_PYTHON_$*); python=; \
	for found in "$$(pyenv root 2>/dev/null)"/versions/$$version.*/bin/python python$$version; do \
	  [ -z "$$python" ] && "$$found" -c 'import ensurepip' 2>/dev/null && python=$$found; \
	done; \
	rm -rf $(@D); \
	if [ -n "$$python" ]; then "$$python" -m venv $(@D); \
	elif command -v micromamba >/dev/null; then \
	  micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge python=$$version pip; \
	else echo "Python $$version was not found; put it or micromamba on the PATH" >&2; exit 1; fi
	touch $@
