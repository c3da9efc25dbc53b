"""The lists that users were served, night by night, and what follows from them.

Fatigue, `readout`, the gates and clean-up all ask `served`. A night is one run's time in service,
however long that is: an hourly job has 24 nights a day.
"""

import hashlib
import json
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.dataset.published import Published
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io.storage import Storage
from adaptdiv_spark.publishing import runs
from adaptdiv_spark.publishing.runs import IN_PROGRESS, RECORD, RUN_ID, Run, read_if_there, read_run
from adaptdiv_spark.redaction import redacted
from adaptdiv_spark.section import Tree
from adaptdiv_spark.users.history import SECONDS_A_DAY

EARLIER = "earlier.json"
"""In a run's folder: the runs before it. So they are known after clean-up, and by one read."""

_MOST_REMEMBERED = 10_000
_EXPERIMENT_KEPT_DAYS = 30


class Night(NamedTuple):
    """What is remembered of a published run."""

    run: str
    start: float
    """`Run.live_from`, in seconds."""
    experiment: str | None


def history(storage: Storage, output: str, run: Run | None) -> list[Night]:
    """The runs up to this one in order of publication, without those that were rolled back."""
    found: list[Night] = []
    with suppress(InputError):  # a damaged record: nothing is known of what came before it
        for one in runs.back_from(storage, output, run):
            found.insert(0, Night(one.id, one.live_from.timestamp(), one.facts.experiment))
            with suppress(ValueError, TypeError):  # formats 1 and 2 have no such file
                stored = json.loads(read_if_there(storage, f"{one.folder}/{EARLIER}") or "")
                return [Night(*night) for night in stored] + found
    return found


def save_history(storage: Storage, output: str, name: str, previous: str | None) -> None:
    """For the new run `name`, which replaces the run `previous`."""
    earlier = history(storage, output, read_run(storage, output, previous))[-_MOST_REMEMBERED:]
    storage.write(f"{output}/runs/{name}/{EARLIER}", json.dumps(earlier).encode())


def served(published: Iterable[Night], until: float) -> list[Night]:
    """Of a `history`, the nights that users were served before `until`, the oldest first.

    A run with the `as_of` of an earlier one is that night again, and replaces it. Any other run
    that goes back in time is a backfill, which nobody was served. So is one that would bring an
    experiment to a night that is over, or take it from that night.
    """
    nights: dict[float, Night] = {}
    newest = -math.inf
    for night in published:
        first_try = nights.get(night.start)
        is_again = first_try and first_try.experiment == night.experiment
        if is_again or newest <= night.start < until:
            nights[night.start], newest = night, max(newest, night.start)
    return list(nights.values())


def shown_runs(storage: Storage, output: str, count: int, until: float) -> list[Run]:
    """The runs of the last `count` nights before `until`, the newest first, if they are kept."""

    def work(storage: Storage, output: str) -> list[Run]:
        nights = served(history(storage, output, runs.find_latest(storage, output)), until)
        try:
            shown = [run for one in nights[-count:] if (run := read_run(storage, output, one.run))]
            for run in shown:
                runs.whole_parts(storage, run)
        except InputError as error:
            raise InputError(
                f"{error} Fatigue reads that run. Restore it, or publish with --set fatigue.runs=N "
                "for fewer runs until it is out of reach."
            ) from None
        return shown[::-1]

    return runs.nearby(storage, output, work) if count else []


def shown_lists(job: Job) -> dict[str, Published]:
    """The runs that fatigue reads, by id, the newest first."""
    config = job.config
    shown = shown_runs(job.storage, config.output.path, config.fatigue_runs, job.now.timestamp())
    return {run.id: Published(run.lists, run.live_from.timestamp()) for run in shown}


def check_experiment(job: Job) -> None:
    """Refuse other arms, shares or settings than were ever published under this name."""
    if not (experiment := job.config.experiment):
        return
    now = _design(job.config)
    then = runs.nearby(
        job.storage, job.config.output.path, partial(_published_design, name=experiment.name)
    )
    for part, before in then.items():
        for key in sorted(before.keys() | now[part].keys()):
            if before.get(key) != now[part].get(key):
                was, is_now = (json.dumps(one.get(key, "not set")) for one in (before, now[part]))
                raise InputError(
                    f"The experiment {experiment.name!r} was published with other arms, shares or "
                    f"settings: {key} was {was}, and is now {is_now}. Its readout would mix two "
                    "experiments. Restore the key, or start another by changing experiment.name."
                )


def save_experiment(job: Job) -> None:
    """Keep the experiment's design apart from its runs, which may be rolled back and deleted."""
    if experiment := job.config.experiment:
        design = json.dumps({"name": experiment.name} | _design(job.config), indent=2)
        job.storage.replace(_design_path(job.config.output.path, experiment.name), design.encode())


def _design(config: Config) -> dict[str, Tree]:
    """By whole key, what the `arms` set, and what they are `compared` with in the config itself.

    A section that no arm changes is the same for all, and is free to change. So is each rule.
    """
    assert config.experiment
    tree = redacted(config.model_dump(mode="json", exclude_unset=True, exclude_none=True))
    arms = _arm_keys(tree["experiment"])
    changed = {
        ".".join(key.split(".")[: 2 if key.startswith("rules.") else 1])
        for arm in tree["experiment"]["arms"].values()
        for key, _ in _flat(arm)
    }
    prefixes = tuple(f"{key}." for key in changed)
    compared = {key: value for key, value in _flat(tree) if f"{key}.".startswith(prefixes)}
    return {"arms": arms, "compared": compared}


def _published_design(storage: Storage, output: str, name: str) -> dict[str, Tree]:
    """Empty for a new name. A run of format 2 saved no design, but its record has the arms."""
    with suppress(ValueError, KeyError, TypeError):
        design = json.loads(read_if_there(storage, _design_path(output, name)) or "")
        return {part: dict(design[part]) for part in ("arms", "compared")}
    for other in runs.run_ids(storage, output):
        with suppress(InputError):
            if (run := read_run(storage, output, other)) and run.facts.experiment == name:
                return {"arms": _arm_keys(run.record["config"]["experiment"])}
    return {}


def _design_path(output: str, name: str) -> str:
    """By a digest, as a name can be any text."""
    return f"{output}/experiments/{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"


def _arm_keys(experiment: Tree) -> Tree:
    arms = {
        name: {key: value for key, value in arm.items() if value != {} or key == "shelves"}
        for name, arm in experiment["arms"].items()
    }
    return dict(_flat(arms, "experiment.arms."))


def _flat(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Whole keys with their values. Paths are blanked, since each night may bring a new file."""
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, "..." if key == "path" else value


def delete_old_runs(storage: Storage, output: str, keep: int, fatigue_runs: int = 0) -> list[str]:
    """Delete all but `keep` runs and those still needed, and what killed jobs left. Returns ids.

    The runs that `rollback` would reach are kept first, and then the newest.
    """
    names, locks = runs.run_ids(storage, output), runs.all_locks(storage, output)
    unpublished = {name for name in names if storage.exists(f"{output}/runs/{name}/{IN_PROGRESS}")}
    running = {name for name in unpublished if not runs.is_abandoned(name)}
    finished = [name for name in names if _has_sound_record(storage, output, name)]
    half_deleted = {
        lock.run
        for lock in locks
        if lock.purpose == "deleting"
        and RUN_ID.fullmatch(lock.run)
        and not storage.exists(f"{output}/runs/{lock.run}/{RECORD}")
    }
    # Read last: a run that was no longer in progress by now has also moved LATEST.
    published = history(storage, output, runs.find_latest(storage, output))
    needed = _needed(published, keep, fatigue_runs).intersection(names)
    others = [name for name in finished if name not in {*needed, *running}]
    kept = {*needed, *running, *others[: max(keep - len(needed), 0)]}
    doomed = sorted({*finished, *unpublished, *half_deleted} - kept)
    deleted = [name for name in doomed if _delete(storage, output, name)]
    for lock in locks:
        if lock.run in deleted or runs.is_abandoned(lock.made):
            storage.delete(lock.path)
    return deleted


def _needed(published: list[Night], keep: int, fatigue_runs: int) -> set[str]:
    """The last `keep` runs, and what fatigue, the gates and `readout` will ask for."""
    if not published:
        return set()
    needed, now = published[-keep:], time.time()
    if fatigue_runs:  # for `explain`, and for a night that is run again
        for place in range(max(len(published) - keep, 0), len(published)):
            needed += served(published[:place], published[place].start)[-fatigue_runs:]
    needed += served(published, now)[-max(fatigue_runs, 1) :]  # for the night after a backfill
    since = min(published[-1].start, now) - _EXPERIMENT_KEPT_DAYS * SECONDS_A_DAY
    recent = {night.experiment for night in published if night.start >= since} - {None}
    return {night.run for night in needed + [one for one in published if one.experiment in recent]}


def _has_sound_record(storage: Storage, output: str, name: str) -> bool:
    """Any other folder may be somebody else's."""
    with suppress(InputError):
        return read_run(storage, output, name) is not None
    return False


def _delete(storage: Storage, output: str, name: str) -> bool:
    """False if a rollback has taken the run. If this is cut short, its lock tells the next job."""
    lock = runs.put_lock(storage, output, "deleting", name)
    # In this order: a rollback that has taken its lock away has also moved LATEST.
    restoring = runs.is_locked(storage, output, "restoring", name)
    is_free = not restoring and runs.latest_id(storage, output) not in (name, "", None)
    if is_free:
        storage.delete(f"{output}/runs/{name}/{RECORD}")  # first, so that it cannot pass for whole
        storage.delete(f"{output}/runs/{name}")
    storage.delete(lock)
    return is_free
