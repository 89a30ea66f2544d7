"""PyTorch's tensors. `make test-pytorch` runs this, with TPUKERNEL_TEST_PYTHON set to a Python that has PyTorch.

That Python is the hosts' and the notebook's, so each test is a program for it.
"""

import functools

import pytest
from local_slice import WITH_RANK
from torch_slice import in_notebook, user_of_torch

import tpukernel


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    with user_of_torch(tmp_path_factory.mktemp("pytorch"), 2) as user:
        with tpukernel.connect(connection_file=user.connection_file) as hosts:
            hosts.push({"plain": {"a": [1.5]}})
            hosts.pull("plain")
            hosts.run(WITH_RANK + "import sys; assert 'torch' not in sys.modules; import torch")
        yield functools.partial(in_notebook, user)


def test_equal_tensors_are_one_value_and_others_are_not(program):
    program("""
        hosts.run("import types; torch.manual_seed(0); model = torch.nn.Sequential(torch.nn.Linear(200, 200))")
        hosts.run("adam = torch.optim.Adam(model.parameters()); model(torch.ones(200)).sum().backward(); adam.step()")
        equal = [
            "torch.arange(4.)", "model.state_dict()", "model", "adam.state_dict()", "adam", "torch.empty(0, 3)",
            "torch.tensor(float('nan'))", "torch.ones(3, dtype=torch.bfloat16)", "torch.eye(3).to_sparse()",
            "torch.tensor([7, rank])[:1]", "torch.ones(2, 3) if rank else torch.ones(3, 2).T",
            "torch.ones(1).expand(4)", "torch.tensor([1j]).conj()", "{torch.ones(2), torch.zeros(2)}",
            "types.SimpleNamespace(weights=torch.ones(2), tags={str(n) for n in range(50)})",
            "torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)",
        ]
        differing = [
            "torch.arange(4.) + rank", "torch.arange(4)[rank : rank + 2]", "torch.zeros(2, 3 - rank)[:0]",
            "torch.arange(100_000) == 99_999 * rank", "torch.zeros(2, dtype=[torch.int32, torch.float32][rank])",
            "torch.arange(4).view(2, 2).transpose(0, rank)", "torch.ones(1, requires_grad=bool(rank))",
            "torch.nn.Parameter(torch.ones(1)) if rank else torch.ones(1, requires_grad=True)",
            "(torch.eye(3) * (rank + 1)).to_sparse()", "torch.tensor([1j]).conj() if rank else torch.tensor([1j])",
            "torch.quantize_per_tensor(torch.ones(2) * (rank + 1), 0.5 * (rank + 1), 0, torch.qint8)",
        ]
        for value in equal + differing:
            hosts.run(f"value = {value}", quiet=True)
            assert isinstance(hosts.pull("value"), list) == (value in differing), value

        hosts.run("state = model.state_dict(); total = float(model[0].weight.detach().sum())")
        model = torch.nn.Sequential(torch.nn.Linear(200, 200))
        model.load_state_dict(hosts.pull("state"))
        assert float(model[0].weight.detach().sum()) == hosts.pull("total")
    """)


def test_tensors_go_and_return_unchanged_and_count_once(program):
    program("""
        from tpukernel.transfer import pull
        large = torch.randn(8, 16, 32, 32)
        for tensor in [
            large, large.bfloat16(), large.to(memory_format=torch.channels_last), large.permute(2, 0, 3, 1),
            torch.tensor(True), torch.ones(3, requires_grad=True), torch.nn.Parameter(large),
        ]:
            hosts.push({"tensor": tensor})
            hosts.run("tensor.detach().mul_(True)", quiet=True)
            back = hosts.pull("tensor")
            facts = [(type(each), each.dtype, each.stride(), each.requires_grad) for each in (back, tensor)]
            assert torch.equal(back, tensor) and back.is_leaf and facts[0] == facts[1], facts
        hosts.push({"setting": lambda: torch.backends.cudnn.benchmark})  # That module has a class of its own.
        hosts.run("assert setting() is False")
        pull.LIMIT = large.nbytes + 10_000
        assert torch.equal(hosts.pull("tensor"), large)
    """)


def test_a_tensor_whose_memory_was_freed_ends_no_python(program):
    program("""
        hosts.run("freed = torch.ones(300, 300); freed.untyped_storage().resize_(0); inside = {freed}")
        for use, name in [(hosts.pull, "freed"), (hosts.check, "freed"), (hosts.show, "freed"), (hosts.pull, "inside")]:
            try:
                said = use(name)
            except tpukernel.Error as error:
                said = error
            assert use == hosts.pull or "memory has been freed" in str(said), (use, said)
        hosts.run("del freed, inside")
    """)


def test_a_host_that_died_is_not_given_the_only_other_hosts_shard(program):
    program("""
        hosts.run(
            "from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh; "
            "mesh = init_device_mesh('cpu', (2,)); whole = torch.arange(4.); "
            "split = distribute_tensor(whole, mesh, [Shard(0)])"
        )
        try:
            hosts.run("import os; os._exit(1)", targets=1)
        except tpukernel.Error:
            hosts.restart(keep=True)
        hosts.run("assert whole[3] == 3 and not {'mesh', 'split'} & set(globals())", targets=1)
    """)
