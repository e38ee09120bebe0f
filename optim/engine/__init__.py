"""What runs a step: flat blocks and stacks of weights, kernels, and the checks around them."""
