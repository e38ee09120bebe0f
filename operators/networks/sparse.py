"""Products with a sparse matrix, in operations that every device and exporter has."""

from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor, nn


class SparseMatrix(nn.Module):
    """A fixed sparse matrix. A state dictionary leaves it out."""

    def __init__(self, matrix: Any) -> None:
        super().__init__()
        self.matrix = scipy.sparse.csr_array(matrix, dtype=np.float32)
        self.shape = self.matrix.shape
        self.times, self.times_transposed = _Sums(self.matrix.T.tocsr()), _Sums(self.matrix)
        """Functions that return `rows @ matrix` and `rows @ matrix.T`."""


class _Sums(nn.Module):
    """Each result is a weighted sum of some entries."""

    def __init__(self, matrix: scipy.sparse.csr_array) -> None:
        super().__init__()
        entries, self._size = matrix.tocoo(), matrix.shape[0]
        self.targets, self.sources = (
            nn.Buffer(torch.tensor(index.astype(np.int64)), persistent=False)
            for index in entries.coords
        )
        self.weights = nn.Buffer(torch.tensor(entries.data), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        terms = rows.gather(-1, self.sources.expand(*rows.shape[:-1], -1)) * self.weights
        sums = terms.new_zeros(*rows.shape[:-1], self._size)
        return sums.scatter_add(-1, self.targets.expand_as(terms), terms)
