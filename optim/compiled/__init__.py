"""Turns the passes of `kernel` into fused loops: C on the CPU, `torch.compile` on accelerators."""
