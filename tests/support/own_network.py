from torch import nn


def build(inputs, outputs):
    layers = nn.Linear(inputs, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout(0.02)
    return nn.Sequential(*layers, nn.Linear(16, outputs))
