"""A script for `tpukernel run`: trains on all hosts, and compares with one process that takes the same batches."""

import copy
import os

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(model, batches):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x, y in batches:
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimiser.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, hosts = dist.get_rank(), dist.get_world_size()
    assert (rank, hosts) == (int(os.environ["TPUKERNEL_RANK"]), int(os.environ["TPUKERNEL_HOSTS"]))
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(40 * hosts, 8).double(), torch.randn(40 * hosts, 1).double())
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).double()
    first = torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    alone = train(copy.deepcopy(model), DataLoader(data, 4 * hosts))
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False), num_workers=2)
    together = train(torch.nn.parallel.DistributedDataParallel(model), loader)

    torch.testing.assert_close(together, alone, rtol=0, atol=1e-12)
    assert (together - first).abs().max() > 0.01
    print("has the weights of one process")
