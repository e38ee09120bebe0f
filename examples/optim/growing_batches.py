"""Batches that grow by the norm test, under any optimizer: python growing_batches.py"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dinokit.optim import GradientNoise, GrowingBatchSampler, NormTest

torch.manual_seed(0)
inputs = torch.randn(2000, 10)
data = TensorDataset(inputs, inputs.sum(1, keepdim=True) + 0.1 * torch.randn(2000, 1))

model = nn.Linear(10, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
sampler = GrowingBatchSampler(len(data), NormTest(initial=16, largest=256))
loader = DataLoader(data, batch_sampler=sampler)
noise = GradientNoise(model.parameters())

for epoch in range(1, 9):
    for x, y in loader:
        optimizer.zero_grad()
        for x_part, y_part in zip(x.chunk(4), y.chunk(4), strict=True):
            loss = nn.functional.mse_loss(model(x_part), y_part)
            (loss * len(x_part) / len(x)).backward()
            noise.add(len(x_part))
        sampler.step(noise.estimate())
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.4f}, batch size {sampler.batch_size}")
