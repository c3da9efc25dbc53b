"""`adaptdiv evaluate`: measure accuracy and diversity on held-out rows."""

import json
from argparse import Namespace

from adaptdiv_spark.commands import job_of
from adaptdiv_spark.commands.printing import print_table


def main(options: Namespace) -> None:
    if options.lists:
        options.set = [
            *options.set,
            f"evaluate.lists.path={json.dumps(options.lists, ensure_ascii=False)}",
        ]
    with job_of(options) as job:
        from adaptdiv_spark.publishing.reports import evaluation_table
        from adaptdiv_spark.workflows.evaluate import evaluate

        evaluation = evaluate(job)
    if options.json:
        print(json.dumps(evaluation.metrics, indent=2))
        return
    table = evaluation_table(evaluation.results, evaluation.record["models"])
    print_table([table.header, *table.rows])
    print(table.note)
    for model, record in evaluation.record["models"].items():
        if record["chosen"]:
            print(f"Chosen for {model}: {json.dumps(record['chosen'])}")
    for note in evaluation.record["notes"]:
        print(f"Note: {note}")
    print(f"Report: {evaluation.folder}/report.html")
