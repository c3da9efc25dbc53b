"""`adaptdiv evaluate`: measure accuracy and diversity on held-out rows."""

import json
import sys
from argparse import Namespace

from adaptdiv_spark.commands import job_of
from adaptdiv_spark.report.console import print_overview, print_remarks, say


def main(options: Namespace) -> None:
    if options.lists:
        options.set = [
            *options.set,
            f"evaluate.lists.path={json.dumps(options.lists, ensure_ascii=False)}",
        ]
    with job_of(options) as job:
        from adaptdiv_spark.report.measured import split_sentence
        from adaptdiv_spark.workflows.evaluate import evaluate

        evaluation = evaluate(job)
    if options.json:
        print(json.dumps(evaluation.metrics, indent=2))
        print_remarks(evaluation.record, sys.stderr)
        return
    print_overview(*evaluation.overview())
    say(split_sentence(evaluation.record["split"]))
    for model, record in evaluation.record["models"].items():
        if record["chosen"]:
            say(f"Chosen for {model}: {json.dumps(record['chosen'])}")
    print_remarks(evaluation.record)
    say(f"Report: {evaluation.folder}/report.html")
