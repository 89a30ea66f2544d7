"""A slice whose hosts have joined PyTorch. TPUKERNEL_TEST_PYTHON names a Python that has it."""

import contextlib
import os
import subprocess
import textwrap
from pathlib import Path

from jax_slice import JaxSlice
from local_slice import User

import tpukernel

PYTHON = os.environ["TPUKERNEL_TEST_PYTHON"]
# Every host asserts that it has the weights which one process gets from the same batches.
TRAINING = Path(__file__).with_name("data_parallel.py")
TRAINED = "has the weights of one process"

PRELUDE = """\
import itertools, os, time
import torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
dist.init_process_group("gloo")
rank = dist.get_rank()

def new_model(*more):
    layers = [torch.nn.Linear(8, 600), *more, torch.nn.Tanh(), torch.nn.Linear(600, 600), torch.nn.Linear(600, 1)]
    model = DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=1)
    return model, torch.optim.Adam(model.parameters(), lr=1e-3)

def train_step(model, optimiser):
    optimiser.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimiser.step()

def total(value):
    dist.all_reduce(summed := torch.tensor([float(value)]))
    return summed.item()

_ = torch.manual_seed(rank)
"""


class TorchSlice(JaxSlice):
    prelude = PRELUDE

    def assert_in_step(self):
        assert self.run("print(total(rank + 1))") == "[0-3] 10.0\n"
        assert self.client.status()["in_step"] is True


@contextlib.contextmanager
def user_of_torch(folder, hosts, *flags):
    with User(folder) as user:
        user.env["OMP_NUM_THREADS"] = "1"
        user.up(hosts, "--python", PYTHON, *flags)
        yield user


def in_notebook(user, code):
    """Runs code with `hosts` and `torch`, on the installed package alone of the tests' environment."""
    folder = user.folder.parent / "packages"
    if not folder.exists():
        folder.mkdir()
        (folder / "tpukernel").symlink_to(Path(tpukernel.__file__).parent)
    source = "import torch, tpukernel\nhosts = tpukernel.connect()\n" + textwrap.dedent(code)
    env = {**user.env, "PYTHONPATH": str(folder)}
    done = subprocess.run([PYTHON, "-c", source], env=env, cwd=user.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
