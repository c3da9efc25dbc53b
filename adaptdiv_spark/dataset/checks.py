"""Refuses tables that were read without fault but do not fit together, or make no sense.

Every table that is matched to another has its unmatched ids counted here, in its tally.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.dataset.block import CANDIDATES, Block
from adaptdiv_spark.dataset.catalogue import MAX_ITEMS
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io.opening import OpenTable
from adaptdiv_spark.io.tally import alike, loosened, respelt, rounded_id
from adaptdiv_spark.users.grouping import numbers_of

if TYPE_CHECKING:
    from adaptdiv_spark.dataset.dataset import Dataset

_LOG, _BLOCKED = "interactions", "rules.blocked"
_TEST, _LISTS = "split.test_path", "evaluate.lists"
_KEYS = {"history": _LOG, "lists": _LISTS, "test": _TEST}
"""The config's key for these fields of a block."""
_IDS_A_PASS = 1_000_000
_RESPELT_SHARE = 0.01
_PLACEHOLDER_SHARE = 0.05
_SURE_TO_MEET = 100  # items of a log and of a table beside it, where there is no catalogue
_SHARED_SHARE = 0.02
_YEAR_1973 = 1e8


class _Comparison(NamedTuple):
    """How the ids of one table stand to those of another."""

    kind: str
    key: str
    other: str
    """The name of the other table."""
    none_match: bool
    examples: pa.StringArray
    """Of the unmatched ids."""
    other_examples: list[str]
    respelt_share: float
    pair: tuple[str, str] | None


def check_dataset(dataset: "Dataset") -> None:
    tables = dataset.job.tables
    if dataset.items > MAX_ITEMS:
        raise InputError(
            f"{tables[_LOG].name} and the catalogue have {dataset.items:,} items; the limit is "
            f"{MAX_ITEMS:,}. Check interactions.item, or drop rare items with interactions.query."
        )
    if "items" in tables and (error := rounded_id(dataset.item_ids, tables["items"].name)):
        raise InputError(error)
    _check_times(dataset)
    _check_placeholders(dataset)
    for matches in (_user_matches(dataset), _item_matches(dataset)):
        for match in matches:
            _check_match(match, tables[match.key])
    _check_items_are_shared(dataset)


def _check_match(match: _Comparison, table: OpenTable) -> None:
    kind, name, other = match.kind, table.name, match.other
    by_query = f", or convert them with {match.key.replace(_TEST, _LOG)}.query"
    fix = f"Write them alike{by_query * (table.table.alias(table.key) == table.key)}."
    if match.none_match:
        theirs, ours = match.examples[:3].to_pylist(), match.other_examples[:3]
        if match.pair:
            theirs, ours = [match.pair[0]], [match.pair[1]]
        raise InputError(
            f"No {kind} id of {name} is in {other}. The first has ids such as {theirs}, the second "
            f"{ours}. Check both {kind} columns. {fix}"
        )
    # One blocked pair that fails to match is an item served against the rules.
    if match.pair and (match.respelt_share >= _RESPELT_SHARE or match.key.endswith(_BLOCKED)):
        where = "it also has" if other == name else f"{other} has"
        raise InputError(
            f"{name} spells {kind} ids in a way that does not match: it has {match.pair[0]!r} "
            f"where {where} {match.pair[1]!r}. {fix}"
        )


def _user_matches(dataset: "Dataset") -> Iterator[_Comparison]:
    """Two spellings of a user lie in different blocks, so a pass looks for a sample's others."""
    job = dataset.job
    counted = {
        key: tally.users for key, tally in job.tallies.items() if key == _LOG or tally.users.total
    }
    if not counted[_LOG].total:  # there is no log to match, but blocked users must have candidates
        counted = {key: users for key, users in counted.items() if key.endswith((_LOG, _BLOCKED))}
    if counted[_LOG].odd == counted[_LOG].total:
        del counted[_LOG]
    samples = {key: pa.array(users.sample) for key, users in counted.items() if users.odd}
    if not samples:
        return
    loose = loosened(pa.concat_arrays(list(samples.values())))
    near = pa.concat_arrays(dataset.blocks.only("ids", "history").sum(_logged_alike, loose))
    for key, sample in samples.items():
        users = counted[key]
        if key != _LOG:
            job.tallies[key].unmatched["users"] = users.odd
        found, pair = respelt(sample, _without_floats(near) if key == _LOG else near)
        if key.endswith(_BLOCKED):
            pair = _any_respelt_user(dataset, key, users.odd)
        yield _Comparison(
            "user",
            key,
            job.tables[_LOG].name,
            users.odd == users.total,
            sample,
            dataset.table_counts["history"].example_users,
            found.mean() * users.odd / users.total,
            pair,
        )


def _any_respelt_user(dataset: "Dataset", key: str, unmatched: int) -> tuple[str, str] | None:
    """Look through all of a table's unmatched users, a bounded number at a time."""
    blocks = dataset.blocks.only("ids", "keys", "history", "test", "users", "tables")
    passes = unmatched // _IDS_A_PASS + 1
    for number in range(passes):
        ids = pa.concat_arrays(blocks.sum(_unmatched_users, (key, number, passes)))
        if pair := respelt(ids, pa.concat_arrays(blocks.sum(_known_alike, loosened(ids)))).pair:
            return pair
    return None


def _item_matches(dataset: "Dataset") -> Iterator[_Comparison]:
    job = dataset.job
    has_catalogue = "items" in job.tables
    catalogue = job.tables["items" if has_catalogue else _LOG].name
    listed = dataset.item_ids.filter(dataset.in_catalogue)
    if products := dataset.inputs.catalogue.products:  # a variant's id can be misspelt too
        listed = pa.concat_arrays([listed, products.variants]).unique()
    logged = dataset.item_ids.filter(dataset.counts.seen > 0)
    for key, ids, rows in _items_of_tables(dataset):
        outside = numbers_of(ids, listed) < 0
        is_file = key.endswith(CANDIDATES)
        if is_file:
            reason, tally = "outside the catalogue", job.tallies[key]
            tally.take_back(reason, rows[outside].sum() - tally.left_out[reason])
        # Without a catalogue, the log and the candidates supply the items, so they are compared.
        standard = listed
        if not has_catalogue and (key == _LOG or is_file):
            standard = _without_floats(logged) if key == _LOG else logged
        odd = outside if standard is listed else numbers_of(ids, standard) < 0
        found, pair = respelt(ids.filter(odd), standard)
        may_differ = not has_catalogue and (is_file or key in (_TEST, _LISTS))
        if may_differ and min(len(ids), len(logged)) >= _SURE_TO_MEET:
            may_differ, outside = False, odd
        if outside.any():
            job.tallies[key].unmatched["items"] = int(outside.sum())
        if key.endswith(_BLOCKED):  # an item that has left the catalogue may stay on the list
            outside = numbers_of(ids, dataset.item_ids) < 0
        yield _Comparison(
            "item",
            key,
            catalogue,
            bool(outside.all()) and not may_differ,
            ids.filter(outside),
            standard[:3].to_pylist(),
            max(found.sum() / len(ids), rows[odd][found].sum() / rows.sum()),
            pair,
        )


def _items_of_tables(dataset: "Dataset") -> Iterator[tuple[str, pa.StringArray, Array]]:
    """Each table's key, its distinct items, and its rows for each."""
    job = dataset.job
    # Once blocks are cut again, for validation, their `test` no longer holds the test file.
    others = ["users"] if dataset.blocks is dataset.inputs.blocks else ["users", "test"]
    for name, (items, *_) in dataset.table_counts.items():
        if name not in others and (key := _KEYS.get(name, name)) in job.tallies and len(items.ids):
            yield key, items.ids, items.table["seen"].to_numpy()
    for name, pairs in dataset.inputs.catalogue.attributes.items():
        if (key := f"attributes.{name}.table") in job.tables:
            ids, rows = pairs.owners.value_counts().flatten()
            yield key, ids, rows.to_numpy()


def _check_times(dataset: "Dataset") -> None:
    config, tally = dataset.job.config, dataset.job.tallies[_LOG]
    half_lives = (one.candidates.half_life_days for one in config.variants.values())
    needs_dates = config.interactions.as_of or any(half_lives)
    if needs_dates and tally.latest is not None and tally.latest < _YEAR_1973:
        raise InputError(
            f"The times of {dataset.job.tables[_LOG].name} end at {tally.latest:,.0f}, so are not "
            "epoch seconds. They can order rows, but as_of and half_life_days need dates: convert "
            "them with interactions.query."
        )


def _check_placeholders(dataset: "Dataset") -> None:
    """A placeholder that holds many rows, and more than a user would, merges many users."""
    log, tally = dataset.job.config.interactions, dataset.job.tallies[_LOG]
    statistics, others = dataset.table_counts["history"].statistics, tally.users.total - 1
    if "missing" in log.model_fields_set and not log.missing:
        return
    assert statistics
    for user, rows in tally.users.placeholder_rows.most_common():
        usual = (tally.kept - rows) / max(others, 1)
        if user == "0":  # often a real id, so it must dwarf every other
            lengths = np.repeat(statistics.rows.values, np.minimum(statistics.rows.counts, 2))
            usual = 5 * lengths[-2:][0]
        if rows >= max(5, 2 * usual, _PLACEHOLDER_SHARE * tally.kept):
            raise InputError(
                f"{dataset.job.tables[_LOG].name}: the user {user!r} has {rows:,} of "
                f"{tally.kept:,} rows. If that stands for no user, set interactions.missing = "
                f"{[*log.missing, user]}. If it is one user, set interactions.missing = []."
            )


def _check_items_are_shared(dataset: "Dataset") -> None:
    """Invoice numbers or dates, taken for items, have one user each. So may a tiny log's items."""
    job, seen = dataset.job, dataset.counts.seen
    rows, least = job.tallies[_LOG].kept, 100 if "items" in job.tables else 12
    trains = any(one.candidates.trainer for one in job.config.variants.values())
    judged = trains and rows >= least and dataset.users > 2
    if judged and seen[seen > 1].sum() < _SHARED_SHARE * seen.sum():
        raise InputError(
            f"{job.tables[_LOG].name}: of {np.count_nonzero(seen):,} items, such as "
            f"{dataset.item_ids.filter(seen > 0)[:3].to_pylist()}, {np.sum(seen > 1):,} have more "
            "than one user, so nothing can be learnt. Check that interactions.item names the "
            "column of items, and not that of orders, sessions or times."
        )


def _logged_alike(block: Block, loose: pa.StringArray) -> list[pa.StringArray]:
    return [alike(block.ids.filter(block.history.rows.lengths > 0), loose)]


def _known_alike(block: Block, loose: pa.StringArray) -> list[pa.StringArray]:
    return [alike(block.ids.filter(_is_known(block)), loose)]


def _unmatched_users(block: Block, shared: tuple[str, int, int]) -> list[pa.StringArray]:
    key, number, passes = shared
    in_pass = (block.parts[key].rows.lengths > 0) & (block.keys % passes == number)
    return [block.ids.filter(in_pass & ~_is_known(block))]


def _is_known(block: Block) -> Array:
    """(users,) whether a table other than a rule's has the user."""
    parts = filter(None, (block.history, block.test, block.users, *block.candidate_files))
    return np.any([part.rows.lengths for part in parts], axis=0)


def _without_floats(ids: pa.StringArray) -> pa.StringArray:
    return ids.filter(pc.invert(pc.ends_with(ids, ".0")))
