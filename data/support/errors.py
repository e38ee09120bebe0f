"""Errors whose message says all that a user needs, so that the command shows no traceback."""


class DinokitError(Exception):
    """A failure with a known cause and a remedy. All of dinokit's own errors derive from it.

    >>> from dinokit.data import open_dataset
    >>> try:
    ...     open_dataset("missing")
    ... except DinokitError as error:
    ...     print(error)
    missing is not a dataset: there is no such folder. ...
    """


class InputError(DinokitError, ValueError):
    """A setting, an argument or a user's file cannot be used.

    >>> from dinokit.data import UniformPrior
    >>> UniformPrior(1, 0)
    Traceback (most recent call last):
    dinokit.data.support.errors.InputError: A prior's lower bound must be below its upper ...
    """


class DatasetError(DinokitError, ValueError):
    """A dataset is missing, damaged, or not the one that was asked for.

    >>> from dinokit.data import open_dataset
    >>> open_dataset("missing")
    Traceback (most recent call last):
    dinokit.data.support.errors.DatasetError: missing is not a dataset: ...
    """


class StoppedError(DinokitError):
    """A signal ended the job, after it had saved its work."""


class ModelFileError(DinokitError, ValueError):
    """A model file or a checkpoint is missing, damaged or of another kind."""
