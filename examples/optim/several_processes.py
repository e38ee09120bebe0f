"""NGN-MD under DDP and then FSDP2: torchrun --standalone --nproc-per-node 2 several_processes.py"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from dinokit.optim import NGNMD

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
dist.init_process_group("nccl" if on_gpus else "gloo")
mesh = init_device_mesh(device.type, (dist.get_world_size(),))
wrappers = {"DDP": DistributedDataParallel, "FSDP2": lambda model: fully_shard(model, mesh=mesh)}

for name, wrap in wrappers.items():
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2)).to(device))
    optimizer = NGNMD(model.parameters(), lr=0.1)  # it averages the loss over the ranks itself
    torch.manual_seed(dist.get_rank())
    for step in range(1, 41):
        x = torch.randn(32, 4, device=device)
        optimizer.zero_grad()
        loss = optimizer.backward(nn.functional.mse_loss(model(x), x[:, :2].sin()))
        optimizer.step()
        if dist.get_rank() == 0 and step in (1, 40):
            print(f"{name} step {step}: loss {loss.item():.4f}")

dist.destroy_process_group()
