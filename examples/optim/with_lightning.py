"""DAN with the NGN step size under Lightning: python with_lightning.py"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dinokit.optim import NGNDAN


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.network = nn.Sequential(layer, nn.Linear(8, 8))

    def configure_optimizers(self):
        return NGNDAN(self.parameters(), hessian_every=5)

    def backward(self, loss):
        self.optimizers().backward(loss)

    def training_step(self, batch, index):
        optimizer = self.optimizers()
        with optimizer.forward_context():  # only for curvature through attention or compiled code
            loss = nn.functional.mse_loss(self.network(batch[0]), batch[1])
        if index % 50 == 0:
            print(f"batch {index}: loss {loss.item():.4f}, step size {optimizer.step_size:.4f}")
        return loss


torch.manual_seed(0)
inputs = torch.randn(3216, 6, 8)
trainer = lightning.Trainer(
    max_epochs=1,
    devices=1,
    accumulate_grad_batches=2,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Regression(), DataLoader(TensorDataset(inputs, inputs.tanh()), batch_size=16))
