"""Adaptive, diverse recommendation lists for millions of users, on Spark or on one machine.

The public names are imported on first use, so that the command line starts at once.
"""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"

_CALLS = [
    *("diversify", "run", "train", "recommend", "publish", "check", "evaluate", "tune", "explain"),
    *("rollback", "export", "similar", "readout", "forget", "save_model", "load_model"),
]
_HOMES = {
    **dict.fromkeys(["AdaptdivError", "GateError", "InputError"], "errors"),
    **dict.fromkeys(["Config", "load_config"], "config"),
    "Metric": "metrics",
    "Reranker": "serving",
    **dict.fromkeys(_CALLS, "api"),
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
