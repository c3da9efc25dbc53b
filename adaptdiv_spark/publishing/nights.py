"""What a run takes from those before it: the lists that they showed, and an experiment's shares."""

from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.dataset.published import Published
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.experiments.settings import Experiment
from adaptdiv_spark.publishing.runs import recent_runs, shown_runs


def shown_lists(job: Job) -> dict[str, Published]:
    """The runs that fatigue reads, by id, the newest first."""
    config = job.config
    before = config.interactions.as_of or job.started
    return {
        run.id: Published(run.lists, run.moment.timestamp(), adds_users=False)
        for run in shown_runs(job.storage, config.output.path, config.fatigue_runs, before)
    }


def check_experiment(job: Job) -> None:
    """Refuse other shares than the experiment has had, since they would move users."""
    if not (experiment := job.config.experiment):
        return
    for run in recent_runs(job.storage, job.config.output.path, None):
        if run.facts.experiment == experiment.name:
            before = Experiment.model_validate(run.record["config"]["experiment"]).shares
            if before != experiment.shares:
                raise InputError(
                    f"Run {run.id} served the experiment {experiment.name!r} with the shares "
                    f"{before}. Other arms or shares would move users between arms: restore "
                    "them, or start another experiment by changing experiment.name."
                )
            return
