# PyTorch. It needs a Python with PyTorch, IPython, cloudpickle and pyzmq: PYTORCH_PYTHON, or micromamba to make one
# from conda-forge, whose build for CPUs is the small one.

PYTORCH_ENV := target/pytorch
PYTORCH_PYTHON ?= $(abspath $(PYTORCH_ENV))/bin/python
PYTORCH_READY := $(if $(filter file,$(origin PYTORCH_PYTHON)),$(PYTORCH_ENV)/.ready)
TORCH_XLA_ENV := target/torch-xla

.PHONY: test-pytorch test-pytorch-backends test-torch-xla
test-pytorch: $(VENV) $(PYTORCH_READY)
	TPUKERNEL_TEST_PYTHON=$(PYTORCH_PYTHON) $(RUN) python -m pytest tests/transfer/with_pytorch.py \
	  tests/pytorch/training.py tests/pytorch/values.py

# These two are too slow for CI. The first needs what `make test-cluster` does.
test-pytorch-backends: $(VENV) $(PYTORCH_READY) ssh-packages
	TPUKERNEL_TEST_PYTHON=$(PYTORCH_PYTHON) tests/ssh/run.sh $(VENV)/bin/python tests/ssh/pytorch_over_ssh.py
	tests/cluster/testbed.sh install
	TPUKERNEL_TEST_PYTHON=$(PYTORCH_PYTHON) PATH="$(abspath $(VENV))/bin:$$PATH" \
	  python -m pytest --confcutdir tests/cluster tests/cluster/pytorch_on_kubelets.py

test-torch-xla: $(VENV) $(TORCH_XLA_ENV)/.ready
	TPUKERNEL_TEST_PYTHON=$(abspath $(TORCH_XLA_ENV))/bin/python $(RUN) python -m pytest tests/pytorch/xla.py

$(PYTORCH_ENV)/.ready:
	@command -v micromamba >/dev/null || \
	  { echo "install micromamba, or name a Python that has PyTorch with PYTORCH_PYTHON=PATH" >&2; exit 1; }
	rm -rf $(PYTORCH_ENV)
	micromamba create --quiet --yes --prefix $(abspath $(PYTORCH_ENV)) --channel conda-forge \
	  python=3.10 pytorch-cpu ipython cloudpickle pyzmq 'numpy<2'
	touch $@

$(TORCH_XLA_ENV)/.ready:
	rm -rf $(TORCH_XLA_ENV)
	micromamba create --quiet --yes --prefix $(abspath $(TORCH_XLA_ENV)) --channel conda-forge \
	  python=3.11 pytorch-cpu=2.9 ipython cloudpickle pip numpy
	$(TORCH_XLA_ENV)/bin/python -m pip install --quiet torch_xla==2.9.0
	touch $@
