"""The errors that a user can act on. The command line prints their message and no stack trace.

The optional libraries. Only training needs them, and only on the driver.
"""

from importlib.util import find_spec

from adaptdiv_spark.redaction import without_passwords


class AdaptdivError(Exception):
    """A failure whose message names the cause and the fix."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(printable(without_passwords(message), keep="\n"))


class InputError(AdaptdivError):
    """The config or the data is wrong, or past a stated limit."""

    exit_status = 2


class GateError(AdaptdivError):
    """A quality gate refused to publish a finished run."""

    exit_status = 3


def printable(text: str, keep: str = "") -> str:
    """Control characters in users' text are shown, so that a terminal does not obey them."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def require_extra(extra: str, modules: list[str], needed_by: str) -> None:
    """Raise an `InputError` unless the modules are installed. Imports none of them."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise InputError(
            f"{needed_by} needs {' and '.join(missing)}, which this Python lacks. "
            f'In the project\'s folder, run: pip install ".[{extra}]"'
        )
