"""An operator with a network of your own, in a loop of your own: python own_loop.py DATA MODEL"""

import sys

import torch
from torch import nn

from dinokit.data import open_dataset
from dinokit.operators import (
    build_operator,
    derivative_informed_loss,
    evaluate,
    random_directions,
    reduce_samples,
    save_operator,
    split_dataset,
)
from dinokit.optim import NGNMD


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, outputs))


def main(folder, model_file):
    training, test = split_dataset(open_dataset(folder))
    operator = build_operator(training, network=network)
    samples = reduce_samples(operator, training)
    optimizer = NGNMD(operator.parameters(), lr=1e-2)
    for _ in range(500):
        batch = samples.take(torch.randint(len(training), (32,)))
        directions = random_directions(32, 4, batch.outputs.shape[1])
        optimizer.zero_grad()
        optimizer.backward(derivative_informed_loss(operator.reduced, batch, directions))
        optimizer.step()
    save_operator(operator, model_file)
    print(evaluate(operator, test).output_error)


if __name__ == "__main__":
    main(*sys.argv[1:])
