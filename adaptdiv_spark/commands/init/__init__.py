"""`adaptdiv init`: write a commented config from the columns of a log and a catalogue."""

from argparse import Namespace
from pathlib import Path

from adaptdiv_spark.errors import InputError
from adaptdiv_spark.report.console import say


def main(options: Namespace) -> None:
    path = Path(options.output)
    if path.exists():
        raise InputError(f"{path} exists, and is left alone. Name a new file with --output.")

    from adaptdiv_spark.commands.init.drafting import draft_config

    roles = ("user", "item", "time", "value")
    flags = {role: name for role in roles if (name := getattr(options, role)) is not None}
    text = draft_config(options.log, options.catalogue, flags, options.encoding)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Use another --output.") from None
    for line in [*text.split("\n"), f"Wrote {path}. Try next: adaptdiv check {path}"]:
        say(line)
