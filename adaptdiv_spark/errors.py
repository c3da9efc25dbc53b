"""The errors that a user can act on. The command line prints their message and no stack trace."""


class AdaptdivError(Exception):
    """A failure whose message names the cause and the fix."""

    exit_status = 1


class InputError(AdaptdivError):
    """The config or the data is wrong, or past a stated limit."""

    exit_status = 2


class GateError(AdaptdivError):
    """A quality gate refused to publish a finished run."""

    exit_status = 3
