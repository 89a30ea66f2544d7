"""torch_xla on the CPU. `make test-torch-xla` runs this.

torch_xla asks a metadata server only on a machine with TPUs, or with PJRT_DEVICE=TPU.
"""

import pytest
from torch_slice import TorchSlice, in_notebook, user_of_torch

STEP = """\
import os, torch, torch.distributed as dist, torch_xla, torch_xla.core.xla_model as xm, torch_xla.runtime as xr

def step(place=lambda x: x):
    model = torch.nn.Linear(4, 1, bias=False).to("xla")
    torch.nn.init.zeros_(model.weight)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.25)
    (model(place(torch.ones(8, 4).to("xla"))) - 1).square().mean().backward()
    xm.optimizer_step(optimiser)
    torch_xla.sync()
    assert model.weight.tolist() == [[0.5] * 4]
    print("trained", flush=True)
    return model, optimiser
"""
TRAINED = "] trained\n"
LAUNCHED = """
def main(index):
    assert not {"MASTER_ADDR", "TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT"} & set(os.environ)
    import torch_xla.distributed.xla_backend
    dist.init_process_group("xla", init_method="xla://")
    step()

if __name__ == "__main__":
    torch_xla.launch(main)
    assert os.environ["TPU_PROCESS_PORT"] == "8471" and "MASTER_PORT" not in os.environ
"""
SPMD = """
import numpy as np, torch_xla.distributed.spmd as xs
xr.use_spmd()
mesh = xs.Mesh(np.arange(4), (2, 2), ("data", "model"))
model, optimiser = step(lambda x: xs.mark_sharding(x, mesh, ("data", None)).global_tensor)
"""
# As on Kubernetes with tpu7x.
ONE_PROCESS_A_HOST = (
    "import os; os.environ.update(TPU_WORKER_HOSTNAMES='a,b', TPU_PROCESS_ADDRESSES='a:8471,b:8471', "
    "TPU_PROCESS_PORT='8471')"
)


@pytest.fixture
def hosts(tmp_path):
    with user_of_torch(tmp_path, 2) as user, TorchSlice(user) as hosts:
        yield hosts


def script(hosts, source, **options):
    (hosts.user.folder / "train.py").write_text(source)
    done = hosts.user("run", "train.py", **options)
    return done.stdout + done.stderr


def test_launch_trains_from_a_script_and_from_a_cell(hosts):
    hosts.run(ONE_PROCESS_A_HOST)
    first = script(hosts, STEP + LAUNCHED)
    assert TRAINED in first and "each host a world of its own" in first, first
    assert "can't watch the collectives inside XLA's graphs" in hosts.user("status").stdout
    assert TRAINED in script(hosts, STEP + LAUNCHED)
    assert TRAINED in hosts.run(STEP + LAUNCHED)
    assert TRAINED in hosts.run("torch_xla.launch(main, start_method='fork')")

    locked = hosts.fail("import threading; lock = threading.Lock(); torch_xla.launch(lambda index: lock)")
    assert 'start_method="fork"' in locked.evalue
    hosts.run("x = torch.ones(2, dtype=torch.bfloat16).to('xla') * 3")
    assert "`%pxrestart`" in "".join(hosts.fail("torch_xla.launch(main)").traceback)
    in_notebook(
        hosts.user,
        """
        import sys
        x = hosts.pull("x")
        assert (x.device.type, x.dtype, x.tolist()) == ("cpu", torch.bfloat16, [3, 3])
        assert "torch_xla" not in sys.modules
        """,
    )


def test_spmd_trains_and_its_tensors_are_values(hosts):
    hosts.run("import os; os.environ['CPU_NUM_DEVICES'] = '4'")
    assert TRAINED in script(hosts, STEP + SPMD)
    assert TRAINED in hosts.run(STEP + SPMD)
    assert "`%pxrestart`" in script(hosts, STEP + "torch_xla.launch(print)", code=1)
    hosts.run("""
import torch_xla.debug.metrics as metrics, torch_xla.distributed.xla_backend
dist.init_process_group("gloo", init_method="xla://")
whole = torch.arange(15.0).view(5, 3).bfloat16()
rows, tiles = whole.to("xla"), whole.to("xla")
wrapped = xs.mark_sharding(rows, mesh, ("model", None)); xs.mark_sharding(tiles, mesh, ("model", "data"))
lazy = {"sum": tiles.sum()}
metrics.clear_all()
""")
    for code in ("lazy?", "wrapped?"):
        assert "tensor on xla:0>" in hosts.run(code)
    hosts.run("""
from tpukernel_worker.shell import editor
for kind, code in [("complete", "lazy['sum'].res"), ("inspect", "lazy")]:
    request = {"msg_type": f"{kind}_request", "content": {"code": code, "cursor_pos": len(code)}}
    answer, _ = editor.run(get_ipython(), request, ())
    assert answer.get("matches") or answer["found"], answer
del editor
""")
    hosts.fail("def fail(x): raise ValueError(x)\nfail(lazy)")
    hosts.client.check("rows", "tiles", "wrapped")
    assert "min 0, max 14, mean 7" in str(hosts.client.show("tiles"))
    hosts.run("assert metrics.metric_data('ExecuteReplicatedTime') is metrics.metric_data('ExecuteTime') is None")
    hosts.run("assert lazy['sum'].item() == 105 and metrics.metric_data('ExecuteReplicatedTime')")

    specs = "print([torch_xla._XLAC._get_xla_sharding_spec(x) for x in (rows, tiles)], model.weight.device)"
    before = hosts.run(specs)
    kept = hosts.user("restart", "--keep")
    assert "Left out" not in kept.stdout + kept.stderr
    assert "devices=[2,2]" in before and hosts.run(specs).endswith(before)
    hosts.run("assert (rows + tiles).sum().item() == 210 and optimiser.param_groups[0]['params'][0] is model.weight")
    in_notebook(
        hosts.user,
        """
        import sys
        whole = torch.arange(15.0).view(5, 3).bfloat16()
        assert all(torch.equal(hosts.pull(name), whole) for name in ("rows", "tiles", "wrapped"))
        assert torch.equal(hosts.pull("tiles[2:, 1]"), whole[2:, 1])
        weight = hosts.pull("model").weight
        assert (type(weight), weight.device.type, weight.tolist()) == (torch.nn.Parameter, "cpu", [[0.5] * 4])
        assert "torch_xla" not in sys.modules
        """,
    )
