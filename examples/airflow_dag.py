"""A nightly task for Airflow 3. It retries a failure, but not a bad config or a refused run."""

import os
import shlex
import subprocess
from datetime import datetime

from airflow.sdk import dag, task
from airflow.sdk.exceptions import AirflowFailException

# `adaptdiv run CONFIG`, or a spark-submit in client mode that ends in the config.
COMMAND = shlex.split(os.environ.get("ADAPTDIV_COMMAND", "adaptdiv run /opt/adaptdiv/shop.toml"))


@dag(schedule="0 3 * * *", start_date=datetime(2026, 1, 1), catchup=False, max_active_runs=1)
def recommendations():
    @task(retries=2)
    def publish(dag_run=None):
        # A retry sees the rows of the first try. A run triggered without a date has no interval.
        as_of = dag_run.data_interval_end or dag_run.run_after
        with subprocess.Popen([*COMMAND, "--as-of", as_of.isoformat()]) as job:
            try:
                status = job.wait()
            finally:
                job.terminate()  # if Airflow stops the task
        if status in (2, 3):
            raise AirflowFailException("adaptdiv refused the input; see the log")
        if status:
            raise RuntimeError(f"adaptdiv ended with status {status}")

    publish()


recommendations()
