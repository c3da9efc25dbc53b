"""The optional libraries. Only training needs them, and only on the driver."""

from importlib.util import find_spec

from adaptdiv_spark.errors import InputError


def require_extra(extra: str, modules: list[str], needed_by: str) -> None:
    """Raise an `InputError` unless the modules are installed. Imports none of them."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise InputError(
            f"{needed_by} needs {' and '.join(missing)}, which this Python lacks. "
            f'In the project\'s folder, run: pip install ".[{extra}]"'
        )
