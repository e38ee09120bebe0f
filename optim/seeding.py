"""Random streams that depend on a seed and a position alone, and so need no saved state."""

import hashlib

import torch


def generator_at(*position: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    """Return a generator for this position, leaving torch's global one untouched."""
    digest = hashlib.blake2b(repr(position).encode(), digest_size=7).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest))
