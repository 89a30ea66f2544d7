"""Modules, optimisers and `DTensor`s as values. `make test-pytorch` runs this."""

import json

import numpy
import pytest
from torch_slice import in_notebook

import tpukernel

SHARDED = """
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
whole = torch.arange(35.0).view(5, 7).bfloat16()
rows = distribute_tensor(whole, mesh, [Shard(0), Replicate()])
columns = distribute_tensor(whole, mesh["data"], [Shard(1)])
"""
# Models whose next steps depend on more than their weights.
MODELS = """
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(6, 6) for _ in range(3))
        self.layers[2].weight = self.layers[1].weight
        self.head = torch.nn.Linear(6, 1)

    def forward(self, x, fails=False):
        for layer in self.layers:
            x = layer(x).tanh()
            assert not fails
        return self.head(x)

def sharded_net(mesh, net, **options):
    fully_shard(net.layers[0], mesh=mesh, **options)
    fully_shard(list(net.layers[1:]), mesh=mesh, **options)
    return fully_shard(net, mesh=mesh, **options)

def with_parallel_layer():
    net = Net()
    parallelize_module(net.layers[0], mesh["model"], ColwiseParallel(output_layouts=Replicate()))
    return net

_ = torch.manual_seed(0)
flat_mesh = init_device_mesh("cpu", (4,))
nets = {
    "sharded": sharded_net(flat_mesh, Net()),
    "hybrid": sharded_net(mesh, Net(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
    "parallel": sharded_net(mesh["data"], with_parallel_layer()),
    "unused": sharded_net(flat_mesh, Net()),
    "evaluated": sharded_net(flat_mesh, Net()),
    "cut short": sharded_net(flat_mesh, Net()),
    "accumulating": sharded_net(flat_mesh, Net()),
    "static": DistributedDataParallel(Net(), static_graph=True),
    "in pairs": DistributedDataParallel(Net(), device_mesh=mesh["data"]),
    "hooked": Net(),
    "parametrized": Net(),
}
_ = torch.nn.utils.parametrizations.spectral_norm(nets["parametrized"].layers[0])
nets["sharded"].set_gradient_divide_factor(8.0)
nets["sharded"].set_force_sum_reduction_for_comms(True)
_ = nets["hooked"].head.weight.register_hook(lambda grad: grad * 0)
_ = nets["hooked"].head.bias.register_post_accumulate_grad_hook(lambda bias: setattr(bias, "grad", bias.grad * 3))
sgds = {name: torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9) for name, net in nets.items()}
batch = torch.arange(12.0).view(2, 6).add(rank).sin()

def train(name):
    nets[name](batch).square().mean().backward()
    sgds[name].step()
    sgds[name].zero_grad()

for name in [name for name in nets if name != "unused"]:
    train(name)
with torch.no_grad():
    nets["evaluated"](batch)
try:
    nets["cut short"](batch, fails=True)
except AssertionError:
    pass
nets["accumulating"].set_requires_gradient_sync(False)
nets["accumulating"](batch).sum().backward()
nets["accumulating"].set_requires_gradient_sync(True)

halted, twin = [sharded_net(flat_mesh, (torch.manual_seed(1), Net())[1]) for _ in range(2)]
def fail_backward(layer, given, result):
    result.register_hook(lambda grad: 1 / 0)
try:
    with halted.layers[0].register_forward_hook(fail_backward):
        halted(batch).sum().backward()
except ZeroDivisionError:
    halted.zero_grad()

def trained():
    for name in [*nets] * 2:
        train(name)
    with torch.nn.utils.parametrize.cached():
        assert nets["parametrized"].layers[0].weight is nets["parametrized"].layers[0].weight
    local = lambda tensor: tensor.to_local() if isinstance(tensor, DTensor) else tensor
    assert fully_shard.state(nets["sharded"]) is not None
    flat = lambda net: [number for each in net.state_dict().values() for number in local(each).flatten().tolist()]
    return {name: flat(net) for name, net in nets.items()}
"""


@pytest.fixture
def hosts(four):
    four.mend()
    four.run(SHARDED)
    return four


def complaint(hosts, name):
    done = hosts.user("check", name, code=1)
    return done.stdout + done.stderr


def test_dtensors_and_models_go_both_ways_with_no_collective(hosts):
    hosts.run("""
every = [[Shard(0), Shard(1)], [Shard(0), Shard(0)], [Replicate(), Shard(1)], [Replicate(), Replicate()]]
tensors = {str(placed): distribute_tensor(whole, mesh, placed) for placed in every}
tensors["in pairs"] = distribute_tensor(whole, mesh["model"], [Shard(1)])
apart = distribute_tensor(whole + rank // 2, mesh["model"], [Shard(1)])
tensors["short"] = distribute_tensor(whole[:1], mesh, [Shard(0), Shard(0)])
tensors["scalar"] = distribute_tensor(torch.tensor(3), mesh, every[3])
partial = DTensor.from_local(whole, mesh, [Partial(), Replicate()])
def mapping_of(tensor):
    for line in open("/proc/self/maps"):
        if tensor.data_ptr() in range(*(int(edge, 16) for edge in line.split()[0].split("-"))):
            return line
model, optimiser = new_model(); train_step(model, optimiser)
""")
    before = hosts.launches()
    in_notebook(
        hosts.user,
        """
        whole = torch.arange(35.0).view(5, 7).bfloat16()
        pulled = hosts.pull("tensors")
        assert pulled.pop("scalar").item() == 3 and torch.equal(pulled.pop("short"), whole[:1]) and len(pulled) == 5
        for tensor in pulled.values():
            assert (type(tensor), tensor.dtype) == (torch.Tensor, torch.bfloat16) and torch.equal(tensor, whole)
        assert torch.equal(hosts.pull("rows[1:, ::3]"), whole[1:, ::3])
        for name, targets, why in [
            ("partial", None, "full_tensor()"), ("rows", 0, "can't be assembled"), ("apart", None, "was not pulled")
        ]:
            try:
                hosts.pull(name, targets=targets)
                raise SystemExit(name)
            except tpukernel.Error as error:
                assert why in str(error), error

        assert torch.equal(hosts.pull("apart", targets="2,3"), whole + 1)
        model = hosts.pull("model")
        assert type(model) is torch.nn.Sequential and len(hosts.pull("optimiser").state) == 6
        hosts.push({"back": model})
        hosts.run("assert all(map(torch.equal, back.parameters(), model.parameters()))")

        layer = torch.nn.Linear(3, 5).bfloat16()
        hosts.push({"layer": layer, "one": whole[:1]}, sharding="(mesh, [Shard(0), Shard(0)])")
        hosts.run("assert isinstance(layer.weight, DTensor) and isinstance(layer.weight, torch.nn.Parameter)")
        back = hosts.pull("layer")
        assert type(back.weight) is torch.nn.Parameter and torch.equal(back.weight, layer.weight)

        large = torch.randn(1024, 512).bfloat16()
        hosts.push({"large": large}, sharding="(mesh, [Shard(0), Replicate()])")
        hosts.run("large.mul_(2); assert 'memfd' in mapping_of(large.to_local()), 'it was copied'")
        assert torch.equal(hosts.pull("large"), large * 2)
        """,
    )
    assert hosts.launches() == before
    hosts.run("assert torch.equal(one.full_tensor(), whole[:1])")
    in_notebook(
        hosts.user,
        """
        from tpukernel.transfer.pickling import Packer
        model = torch.nn.Linear(512, 512).bfloat16()
        (packer := Packer()).dump(model)
        model.weight.detach().zero_()
        assert len(packer.buffers) == 1 and not any(packer.buffers[0]), "it was copied"
        for sharding, why in [("mesh", "(mesh, [Shard(0)])"), ("(mesh, [Shard(2), Shard(0)])", "too few dimensions")]:
            try:
                hosts.push({"x": torch.ones(2)}, sharding=sharding)
                raise SystemExit(sharding)
            except tpukernel.Error as error:
                assert why in f"{error} {getattr(error, 'traceback', '')}", error
        """,
    )


def test_check_names_the_part_and_the_rank(hosts):
    hosts.run("model, optimiser = new_model(); train_step(model, optimiser)")
    hosts.client.check("model", "optimiser", "rows", "columns", "whole")
    hosts.run("""
if rank == 2:
    model.module[2].bias.data[7] += 1
    optimiser.state[model.module[0].weight]["exp_avg"][0, 0] = float("nan")
    rows.to_local()[0, 0] = float("inf")
""")
    for name, path, fault in [
        ("model", "model.module[2].bias", "differ"),
        ("optimiser", "optimiser.state_dict()['state'][0]['exp_avg']", "NaN"),
        ("rows", "rows", "infinit"),
    ]:
        said = complaint(hosts, name)
        assert path in said and fault in said and "rank 2" in said, said
    with pytest.raises(tpukernel.Error, match="was not pulled"):
        hosts.client.pull("rows")


def test_show_has_the_whole_tensor_and_its_own_type(hosts):
    hosts.run("model, optimiser = new_model(); train_step(model, optimiser)")
    before = hosts.launches()
    rows = str(hosts.client.show("rows"))
    assert "bfloat16[5, 7]" in rows and "min 0, max 34, mean 17" in rows and "'data': 2" in rows, rows
    assert "min 0, max 34, mean 17" in str(hosts.client.show("rows", targets="1,3"))
    assert "mean 17, norm 116.98" in str(hosts.client.show("columns"))
    assert "min 7, max 13" in str(hosts.client.show("rows[1]"))
    assert "bfloat16[5, 7], 70 B" in str(hosts.client.show("whole"))
    assert ".module[2].weight" in str(hosts.client.show("model"))
    assert "exp_avg_sq" in str(hosts.client.show("optimiser"))
    assert hosts.launches() == before


def test_training_goes_on_after_a_restart_and_from_a_save(hosts):
    hosts.restart()
    hosts.mend()
    hosts.run(SHARDED + MODELS)
    hosts.run("""
def halving(group, bucket):
    future = dist.all_reduce(bucket.buffer().div_(2), group=group, async_op=True).get_future()
    return future.then(lambda done: done.value()[0])

model, optimiser = new_model()
model.register_comm_hook(dist.group.WORLD, halving)
schedule = torch.optim.lr_scheduler.StepLR(optimiser, 1)
optimiser.register_step_post_hook(lambda *_: schedule.step())
train_step(model, optimiser)
pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
dead = dist.new_group(); dist.destroy_process_group(dead)
flat = torch.zeros(6); view = flat[2:].view(2, 2).T; empty = torch.ones(0, 3)
sharded = torch.nn.Parameter(rows.float()); (sharded * 2).sum().backward()
fsdp = fully_shard(torch.nn.Linear(4, 4), mesh=mesh["data"]); fsdp(torch.ones(4)).sum().backward()
bias, state = fsdp.bias, fsdp.state_dict()
doubled = torch.nn.Identity()
first_hook = doubled.register_forward_hook(lambda module, given, result: result * 2).id

def outcome():
    assert bias.grad.full_tensor().tolist() == [1] * 4 and state["weight"].full_tensor().shape == (4, 4)
    assert bias is fsdp.bias and doubled(1) == 2 and doubled.register_forward_hook(lambda *_: None).id > first_hook
    grad = model.module[0].weight.grad.sum().item()
    for _ in range(3):
        train_step(model, optimiser)
    assert schedule.last_epoch == 4 and optimiser.param_groups[0]["lr"] < 1e-6
    view[0, 1] = 5
    dist.all_reduce(x := torch.tensor([rank]), group=pair)
    assert flat[4] == 5 and x.item() == [1, 5][rank // 2] and empty.shape == (0, 3)
    assert torch.equal(rows.full_tensor(), whole) and sharded.grad.full_tensor().mean() == 2
    assert isinstance(sharded, torch.nn.Parameter)
    return [grad, model.module[0].weight.grad.norm().item(), model.module[2].weight.norm().item(), torch.rand(1).item()]
""")

    def outcome():
        hosts.run("result, weights = outcome(), trained()")
        return numpy.array(hosts.client.pull("result")), hosts.client.pull("weights")

    def assert_same_outcome():
        result, weights = outcome()
        numpy.testing.assert_allclose(result, expected, rtol=1e-4)
        for own, before in zip(weights, expected_weights, strict=True):
            for name in before:  # A new reducer may sum in another order.
                numpy.testing.assert_allclose(own[name], before[name], rtol=0, atol=1e-6, err_msg=name)

    saved = hosts.user("save")
    assert "`dead`: it holds a process group" in saved.stdout + saved.stderr
    assert (saved.stdout + saved.stderr).count("Left out") == 1, saved.stderr
    (save,) = hosts.user.home.glob("saves/*/*")
    index = json.loads(numpy.load(save / "host-0.npz")["index.json"])
    arrays = {array["path"]: (array["dtype"], array["shape"]) for array in index["arrays"].values()}
    assert arrays["whole"] == ("bfloat16", [5, 7]) and arrays["model.module[2].weight"] == ("float32", [600, 600])
    # Each host has the weights, their gradients and Adam's two moments, and they are written once.
    assert sum(file.stat().st_size for file in save.iterdir()) < 5 * 4 * 600 * 600 + (1 << 20)

    expected, expected_weights = outcome()
    hosts.user("restore")
    hosts.user("restart", "--keep")
    assert_same_outcome()
    hosts.user("restart")
    hosts.user("restore")
    assert_same_outcome()
    hosts.run("""
for net in (halted, twin):
    net(batch).sum().backward()
assert all(a.grad.to_local().equal(b.grad.to_local()) for a, b in zip(halted.parameters(), twin.parameters()))
""")
    hosts.assert_in_step()
