"""Adaptive, diverse recommendation lists for millions of users, on PySpark.

The public names are imported on first use, so that the command line starts at once.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "AdaptdivError": "errors",
    "GateError": "errors",
    "InputError": "errors",
    "Config": "config",
    "load_config": "config",
    "run": "api",
    "train": "api",
    "recommend": "api",
    "publish": "api",
    "save_model": "api",
    "load_model": "api",
    "evaluate": "api",
    "tune": "api",
    "explain": "api",
    "check": "api",
    "rollback": "api",
    "export": "api",
    "similar": "api",
    "readout": "api",
    "diversify": "api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
