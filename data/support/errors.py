"""Errors whose message says all that a user needs, so that the command shows no traceback."""


class DinokitError(Exception):
    """A failure with a known cause and a remedy."""


class InputError(DinokitError, ValueError):
    """A setting, an argument or a user's file cannot be used."""


class DatasetError(DinokitError, ValueError):
    """A dataset is missing, damaged, or not the one that was asked for."""


class StoppedError(DinokitError):
    """A signal ended the job, after it had saved its work."""


class ModelFileError(DinokitError, ValueError):
    """A model file or a checkpoint is missing, damaged or of another kind."""
