"""NGN-MD with a schedule, accumulation, clipping and mixed precision: python plain_loop.py"""

import torch
from torch import nn

from dinokit.optim import NGNMD

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
inputs = torch.randn(100, 64, 4, device=device)
targets = inputs.sum(-1, keepdim=True).sin()

model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
optimizer = NGNMD(model.parameters(), lr=0.3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(inputs))
scaler = torch.amp.GradScaler(device, init_scale=1024)

for step, (x, y) in enumerate(zip(inputs, targets, strict=True), 1):
    optimizer.zero_grad()
    for x_part, y_part in zip(x.chunk(2), y.chunk(2), strict=True):
        with torch.autocast(device, torch.float16):
            loss = nn.functional.mse_loss(model(x_part), y_part)
        optimizer.backward(scaler.scale(loss / 2))  # in place of .backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    if step == 1 or step % 25 == 0:
        print(f"step {step}: loss {loss.item():.4f}, step size {optimizer.step_size:.4f}")
