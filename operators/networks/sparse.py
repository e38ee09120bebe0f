"""Products with a sparse matrix, in operations that every device and exporter has."""

from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor, nn


class SparseMatrix(nn.Module):
    """A fixed matrix with few entries in each row and column. A state dictionary leaves it out."""

    def __init__(self, matrix: Any) -> None:
        super().__init__()
        self.matrix = scipy.sparse.csr_array(matrix, dtype=np.float32)
        self.shape = self.matrix.shape
        self.times, self.times_transposed = _Sums(self.matrix.T.tocsr()), _Sums(self.matrix)
        """Functions that return `rows @ matrix` and `rows @ matrix.T`."""


class _Sums(nn.Module):
    """Each result is a weighted sum of a few entries."""

    def __init__(self, matrix: scipy.sparse.csr_array) -> None:
        super().__init__()
        counts = np.diff(matrix.indptr)
        used = np.arange(max(1, counts.max())) < counts[:, None]
        index, weights = np.zeros(used.shape, np.int64), np.zeros(used.shape, np.float32)
        index[used], weights[used] = matrix.indices, matrix.data
        self.index = nn.Buffer(torch.tensor(index.T).flatten(), persistent=False)
        self.weights = nn.Buffer(torch.tensor(weights.T).contiguous(), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        terms = rows.gather(-1, self.index.expand(*rows.shape[:-1], -1))
        return (terms.unflatten(-1, self.weights.shape) * self.weights).sum(dim=-2)
