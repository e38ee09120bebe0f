import contextlib


def cheaper_second_derivatives(nodes):
    return contextlib.nullcontext()
