"""Hessian-averaged Newton on a regression, on any torch loss and on a stream: python newton.py"""

import torch

from dinokit.optim import GeneralizedLinearModel, Stream, minimize

torch.manual_seed(0)
truth = torch.randn(20, dtype=torch.float64) / 4


def draw(count, generator=None):
    features = torch.randn(count, len(truth), dtype=torch.float64, generator=generator)
    return features, torch.bernoulli(torch.sigmoid(features @ truth), generator=generator)


def brier_score(x, features, labels):
    return (torch.sigmoid(features @ x) - labels).square().mean()


data = draw(5000)
stream = Stream(lambda count, generator: GeneralizedLinearModel(*draw(count, generator)))
results = {
    "logistic regression": minimize(GeneralizedLinearModel(*data, l2=1e-4)),
    "Brier score": minimize(brier_score, torch.zeros_like(truth), data),
    "endless stream": minimize(stream, tolerance=0.02),
}
for name, result in results.items():
    print(f"{name}: error {(result.x - truth).norm():.3f}. {result.message}")
