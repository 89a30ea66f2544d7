import pytest


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    # It needs a Python with PyTorch, and pytest loads this file in runs that have none.
    from torch_slice import TorchSlice, user_of_torch

    with user_of_torch(tmp_path_factory.mktemp("pytorch"), 4) as user, TorchSlice(user) as hosts:
        yield hosts
