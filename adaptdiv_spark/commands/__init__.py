"""The commands: `jobs` has those that take a config, and each other one has a module."""

from argparse import Namespace
from importlib import import_module


def dispatch(options: Namespace) -> None:
    """Workflows are slow to import, so a mistake in the config is told first."""
    if "config" not in options:
        import_module(f"{__name__}.{options.command}").main(options)
        return
    from adaptdiv_spark.config import load_config

    as_of = [f"interactions.as_of={options.as_of}"] if options.as_of else []
    config = load_config(options.config, [*options.set, *as_of])
    getattr(import_module(f"{__name__}.jobs"), options.command)(config, options)
