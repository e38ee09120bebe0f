"""DAN on a transformer, with curvature from a smaller batch: python hessian_batch.py"""

from functools import partial

import torch
from torch import nn

from dinokit.optim import NGNDAN, HessianBatches

torch.manual_seed(0)
sequences = torch.randn(512, 6, 8)
targets = sequences.mean(1, keepdim=True) + sequences.tanh()

model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), nn.Linear(8, 8))
optimizer = NGNDAN(model.parameters(), hessian_every=5)
hessian_batches = HessianBatches(len(sequences), 16, order="cyclic")


def loss_on(rows):
    return nn.functional.mse_loss(model(sequences[rows]), targets[rows])


for step in range(1, 101):
    optimizer.zero_grad()
    # As a function, the loss is computed only when a probe is due, and with unfused attention.
    optimizer.probe(partial(loss_on, hessian_batches[optimizer.hessian_updates]))
    loss = optimizer.backward(loss_on(torch.randint(len(sequences), (64,))))
    optimizer.step()
    if step == 1 or step % 25 == 0:
        print(f"step {step}: loss {loss.item():.4f}, step size {optimizer.step_size:.4f}")
