"""The command line. Its options are parsed here, and `commands` does the rest."""

import argparse
import errno
import logging
import signal
import sys
from collections.abc import Sequence

from adaptdiv_spark import __version__
from adaptdiv_spark.commands import dispatch
from adaptdiv_spark.errors import AdaptdivError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Exit status: 0 done, 2 bad config or input, 3 a gate refused, 1 else."""
    options = parser().parse_args(arguments)
    log = logging.getLogger("adaptdiv")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    # PySpark logs each failed query as JSON with a stack trace, beside raising it.
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        logging.getLogger(name).disabled = True
    logging.basicConfig(handlers=[logging.NullHandler()])  # Py4J logs interrupts with a trace
    # A scheduler stops a job with SIGTERM: unwind, so that a half-written run is removed. Only
    # after a KeyboardInterrupt does Py4J drop the call in flight and stay usable.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        dispatch(options)
    except (Exception, KeyboardInterrupt) as error:
        if _follows_interrupt(error):
            print("adaptdiv: interrupted", file=sys.stderr)
            return 1
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error = AdaptdivError(f"Cannot write {error.filename or 'a file'}: {error.strerror}.")
        if not isinstance(error, AdaptdivError):
            raise
        print(f"adaptdiv: {error}", file=sys.stderr)
        return error.exit_status
    finally:
        log.handlers = []  # a later call may have another standard error
    return 0


def _follows_interrupt(error: BaseException | None) -> bool:
    """Cleaning up a call that was cut off can raise an error of its own."""
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="adaptdiv", description="Recommendation lists as varied as each user's own taste."
    )
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, purpose: str, config: bool = True) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose.capitalize() + ".")
        if config:
            added.add_argument("config", metavar="CONFIG", help="a TOML file")
            added.add_argument(
                "--set",
                action="append",
                default=[],
                metavar="KEY=VALUE",
                help="override a key, as in --set rerank.count=20; may be repeated",
            )
            added.add_argument("--as-of", metavar="TIME", help="see only rows before this time")
        return added

    demo = command("demo", "run on a small synthetic log and show lists", config=False)
    demo.add_argument("--folder", default="adaptdiv-demo", help="where to put its files")
    demo.add_argument(
        "--example",
        choices=["shop", "news", "scores"],
        help="write the data of a guide in docs/guides, and run nothing",
    )

    init = command("init", "write a config from your files' columns", config=False)
    init.add_argument("log", metavar="LOG")
    init.add_argument("catalogue", metavar="CATALOGUE", nargs="?")
    init.add_argument(
        "--output", metavar="FILE", default="adaptdiv.toml", help="default: %(default)s"
    )

    for role in ("user", "item", "time", "value"):
        init.add_argument(f"--{role}", metavar="COLUMN", help=f"the log's {role} column")
    init.add_argument(
        "--time-format", metavar="PATTERN", help="where days could be months, as in %%d/%%m/%%Y"
    )
    init.add_argument("--encoding", metavar="NAME", help="of text files; default: utf-8")
    init.add_argument(
        "--weights", metavar="KIND=WEIGHT,...", help="what each kind of event weighs, as in 1=1,4=5"
    )

    command("check", "validate and profile the input, without training")
    command("run", "train, re-rank and publish")
    command("train", "train a model and save it")

    recommend = command("recommend", "publish lists from a saved model and today's log")
    recommend.add_argument("--model", metavar="DIR", help="default: the newest")

    evaluate = command("evaluate", "measure accuracy and diversity on held-out rows")
    evaluate.add_argument("--lists", metavar="PATH", help="a table of user, item, rank to measure")
    evaluate.add_argument("--json", action="store_true", help="print the metrics as JSON")

    command("tune", "find the most diversity for the accuracy that you will give up")

    explain = command("explain", "say why a user's published list is what it is")
    explain.add_argument("--user", metavar="ID", required=True)

    rollback = command("rollback", "point LATEST at an earlier run")
    rollback.add_argument("--to", metavar="ID", help="default: the run before the present one")
    rollback.add_argument("--similar", action="store_true", help="the lists of `adaptdiv similar`")

    export = command("export", "write the published lists to one file, one row a user")
    export.add_argument("path", metavar="PATH", help="a .jsonl, .parquet or .csv file")
    export.add_argument("--titles", action="store_true", help="add the items' titles")
    export.add_argument("--columns", metavar="A,B", default="", help="add catalogue columns")
    export.add_argument("--similar", action="store_true", help="the lists of `adaptdiv similar`")

    forget = command("forget", "remove users from every kept run, model and report")
    forget.add_argument("--users", metavar="FILE", required=True, help="a table with a user column")

    similar = command("similar", "publish a varied list of similar items for each item")
    similar.add_argument("--model", metavar="DIR", help="a saved model; default: train one")

    readout = command("readout", "compare the arms of the experiment on the log since it began")
    readout.add_argument("--json", action="store_true", help="print the figures as JSON")

    command("compile", "compile the numerical code now, so that no run has to", config=False)
    package = command("package", "build what spark-submit ships to a cluster", config=False)
    package.add_argument("--output", metavar="DIR", default="dist", help="default: dist")
    package.add_argument(
        "--include",
        action="append",
        default=[],
        metavar="NAME",
        help="also ship this installed library, for a driver inside the cluster; may be repeated",
    )
    return top
