# Hosts whose Python is not the notebook's. It needs a second Python of 3.10 or later: OTHER_PYTHON, or the oldest
# that is on the PATH or in pyenv.

OTHER_VENV := target/other-python

.PHONY: test-other-python
test-other-python: $(VENV) $(OTHER_VENV)/.ready
	TPUKERNEL_TEST_PYTHON=$(abspath $(OTHER_VENV))/bin/python $(RUN) python -m pytest tests/transfer/other_python.py

$(OTHER_VENV)/.ready: | $(VENV)
	@python="$(OTHER_PYTHON)"; own=$$($(VENV)/bin/python -c 'import sys; print(sys.version_info[1])'); \
	for minor in $$(seq 10 19 | grep -vx $$own); do \
	  for found in "$$(pyenv root 2>/dev/null)"/versions/3.$$minor.*/bin/python python3.$$minor; do \
	    [ -z "$$python" ] && "$$found" -c 'import ensurepip' 2>/dev/null && python=$$found; \
	  done; \
	done; \
	[ -n "$$python" ] || { echo "no Python other than 3.$$own was found; name one with OTHER_PYTHON=PATH" >&2; exit 1; }; \
	"$$python" -m venv --clear $(OTHER_VENV)
	$(OTHER_VENV)/bin/python -m pip install --quiet --no-compile ipython cloudpickle 'numpy<2; python_version < "3.13"' numpy
	touch $@
