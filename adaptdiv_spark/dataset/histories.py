"""From a block's log to its users' histories."""

from dataclasses import replace
from typing import Literal

from adaptdiv_spark.candidates.settings import Candidates
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io.tally import Tally
from adaptdiv_spark.users.grouping import Part, empty_part
from adaptdiv_spark.users.history import cancel_disliked, merge_repeats


def with_history(block: Block, repeats: Literal["sum", "last"], keep_log: bool) -> Block:
    """The block with the `history` and `disliked` of its log."""
    log, nothing = block.log, empty_part(len(block.keys))
    rows, disliked = log.rows, nothing
    if rows.disliked is not None:
        dislikes = replace(rows, times=None, disliked=None).where(rows.disliked)
        disliked = Part(log.item_ids, dislikes.where(dislikes.first_of_repeats()))
        rows = replace(cancel_disliked(rows, rows.disliked), disliked=None)
    history = Part(log.item_ids, merge_repeats(rows, repeats))
    return replace(block, history=history, disliked=disliked, log=log if keep_log else nothing)


def minus_one_dislikes(candidates: Candidates) -> bool:
    """A config that lets what was not liked come back says that -1 is only an impression."""
    return (candidates.exclude or "all") == "all" and candidates.among != "history"


def exclusion(job: Job, tally: Tally) -> Literal["all", "positive", "none"]:
    """`candidates.exclude` with its default resolved.

    Also refuses a value column whose meaning the config leaves open.
    """
    log, candidates = job.config.interactions, job.config.candidates
    explained = log.positive_from is not None or log.value_scale or log.event_weights
    if log.value and not (explained or tally.is_flag):
        examples = ", ".join(f"{value:g}" for value in sorted(tally.values))
        raise InputError(
            f"{job.tables['interactions'].name}: column {log.value!r} is not a flag (it holds "
            f"{examples}). For ratings, set interactions.positive_from to the lowest that means a "
            'like. For counts, set interactions.value_scale to "log" or "linear".'
        )
    if candidates.among == "history":
        return candidates.exclude or "none"
    return candidates.exclude or ("positive" if tally.is_flag else "all")
