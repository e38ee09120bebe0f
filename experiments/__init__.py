"""The papers' experiments, and benchmarks of speed and accuracy."""

NAMES = (
    "dino",
    "hessian-averaging",
    "adaptive-sampling",
    "ngn-toys",
    "vision",
    "language",
    "tuning",
)
