"""Newton methods with a dense, averaged Hessian (arXiv 2204.09266 and 2408.07268)."""
