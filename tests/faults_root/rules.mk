# Faults that only the kernel can give: a memory limit, a full disk and slow links. It needs root and iproute2.

.PHONY: test-faults-root
test-faults-root: $(VENV)
	$(RUN) unshare --mount python -m pytest $(PYTEST_FLAGS) tests/faults_root
