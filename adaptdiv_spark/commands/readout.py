"""`adaptdiv readout`: compare the arms of the experiment on the log since it began."""

import json
import sys
from argparse import Namespace

from adaptdiv_spark.commands import job_of
from adaptdiv_spark.report.console import print_overview, print_remarks, say

_FIGURES = (
    "experiment",
    "began",
    "until",
    "runs",
    "value",
    "control",
    "sizes_p_value",
    "caps",
    "arms",
)


def main(options: Namespace) -> None:
    with job_of(options) as job:
        from adaptdiv_spark.workflows.readout import readout

        found = readout(job)
    if options.json:
        print(json.dumps({key: found.record[key] for key in _FIGURES}, indent=2))
        print_remarks(found.record, sys.stderr)
        return
    print_overview(*found.overview())
    print_remarks(found.record)
    say(f"Report: {found.folder}/report.html")
