"""A run's re-ranking for one user at a time, for a team that serves lists online."""

import io
import json
import math
import operator
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count, repeat
from os import PathLike
from typing import TYPE_CHECKING, Any, Self
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.pools import Pool
from adaptdiv_spark.candidates.sourcing import Sourcing
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.experiments.settings import Experiment
from adaptdiv_spark.hashing import hash_ids, mix
from adaptdiv_spark.io.storage import ArrowStorage
from adaptdiv_spark.items.attributes import Attributes
from adaptdiv_spark.items.columns import spelling
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.lists.outputs import fits, id_type
from adaptdiv_spark.models.trending import Trends
from adaptdiv_spark.rerank.gains import Gains, ItemSide
from adaptdiv_spark.rerank.greedy import Workspace, extend
from adaptdiv_spark.rerank.lists import MODEL, Lists
from adaptdiv_spark.rerank.plan import Plan
from adaptdiv_spark.rerank.reranker import BatchReranker
from adaptdiv_spark.rerank.settings import Rerank, SettingArrays
from adaptdiv_spark.rules.boost import Boost
from adaptdiv_spark.rules.fatigue import Fatigue
from adaptdiv_spark.rules.match import Match, value_names
from adaptdiv_spark.rules.reserve import Reserve
from adaptdiv_spark.rules.rule import Rule, UserBatch
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.profiles import Histogram, Population, fill_entropies
from adaptdiv_spark.users.rows import Rows

if TYPE_CHECKING:
    from adaptdiv_spark.config.schema import Config, Variant
    from adaptdiv_spark.dataset.dataset import Dataset
    from adaptdiv_spark.exposure.solver import Solution

FILE = "serving.npz"
_ARGUMENTS = {"blocked": "blocked", "fatigue": "ignored", "match": "columns"}
"""For each rule that reads rows of single users, the argument of `rerank` that brings them."""
_MOST_KINDS = 4096
_BARRED, _SEEN = 1, 2
_NO_KEY = np.zeros(1, np.uint64)
_WHOLE_NUMBER = re.compile("0|-?[1-9][0-9]{0,19}")

Id = str | int


class Reranker:
    """Gives the list that a run would give, from one user's scores. Threads may share it."""

    def __init__(self, saved: dict[str, Any]) -> None:
        numbers = {item: number for number, item in enumerate(saved["items"]) if item is not None}
        numbers |= {variant: numbers[product] for variant, product in saved["products"]}
        whole = {int(item): n for item, n in numbers.items() if _WHOLE_NUMBER.fullmatch(item)}
        self._numbers: dict[Any, int] = {**numbers, **whole}
        self._ids = (
            [item and int(item) for item in saved["items"]]
            if saved["whole_ids"]
            else saved["items"]
        )
        self._experiment = saved["experiment"] and Experiment(**saved["experiment"])
        self._shelves = {(one["arm"], one["shelf"]): _Shelf(one) for one in saved["variants"]}
        self.needs = {key: why for one in self._shelves.values() for key, why in one.needs.items()}
        """The arguments that `rerank` requires for this run, each with the rule that reads it."""

    @classmethod
    def load(cls, run_folder: str | PathLike[str]) -> Self:
        """Read a published run, such as `run(...).folder`."""
        storage = ArrowStorage()
        if not storage.exists(path := f"{storage.absolute(str(run_folder))}/{FILE}"):
            raise InputError(
                f"{run_folder} has no {FILE}. Name the folder of one run, OUTPUT/runs/ID. If an "
                "earlier version made it, run again."
            )
        try:
            arrays = dict(np.load(io.BytesIO(storage.read(path))))
            text = arrays["settings"].tobytes()
            return cls(
                json.loads(text, object_hook=lambda one: arrays.get(str(one.get("$array")), one))
            )
        except (BadZipFile, EOFError, KeyError, ValueError):
            raise InputError(f"{path} is damaged. Restore it, or run again.") from None

    def arm_of(self, user: Id) -> str:
        """The user's arm of the run's experiment, or "" if it has none."""
        experiment = self._experiment
        return list(experiment.shares)[experiment.arms_of(_key(user))[0]] if experiment else ""

    def rerank(
        self,
        items: Sequence[Id] | Array,
        scores: Sequence[float] | Array,
        history: Iterable[Id] = (),
        user: Id | None = None,
        *,
        shelf: str = "",
        earlier: Iterable[Id] | None = None,
        blocked: Iterable[Id] | None = None,
        ignored: Mapping[Id, int] | None = None,
        columns: Mapping[str, Any] | None = None,
    ) -> list[Id]:
        """Item ids in rank order. Items that the run does not know are left out.

        Args:
            items: The user's candidates, in any order.
            scores: One for each, on the scale of the run's own scores.
            history: The items that the user has taken or liked.
            user: The user's id. It chooses their arm, and seeds any noise.
            shelf: The shelf to fill, where the run has shelves.
            earlier: The items on the user's earlier shelves.
            blocked: Other items that the user must not get, such as those they disliked.
            ignored: For fatigue: by item, the number of showings that drew no response.
            columns: The user's row of `[users]`, for `rules.match` and `users.segment`.
        """
        if user is None and self._experiment:
            raise InputError("The run has an experiment. Pass `user`, whose id chooses the arm.")
        arm = "" if user is None else self.arm_of(user)
        if not (own := self._shelves.get((arm, shelf))):
            names = [name for other, name in self._shelves if other == arm]
            raise InputError(f"There is no shelf {shelf!r} for this user. Pass one of {names}.")
        for name, rule in own.needs.items():
            given = {"earlier": earlier, "blocked": blocked, "ignored": ignored, "columns": columns}
            if (given | {"user": user}).get(name) is None:
                raise InputError(f"The run uses {rule}, which needs `{name}`. Pass it.")
        numbers, scores = self._numbered(items), np.ascontiguousarray(scores, float)
        if scores.shape != numbers.shape or not math.isfinite(scores.dot(scores)):
            raise InputError("Pass one finite score for each item.")
        known, bars = self._known(history), self._known(blocked) + self._known(earlier)
        key = _key(user) if "user" in own.needs else _NO_KEY
        found = own.quick_list(numbers, scores, known, bars, key)
        if found is None:
            shown = _rows(self._numbered(list(ignored or ())), [*(ignored or {}).values()])
            found = own.full_list(_rows(numbers, scores), known, bars, key, shown, columns or {})
        return [self._ids[number] for number in found if number >= 0]

    def _numbered(self, items: Sequence[Id] | Array) -> Array:
        """-1 for an item that the run does not know."""
        items = items.tolist() if isinstance(items, np.ndarray) else items
        return np.fromiter(map(self._numbers.get, items, repeat(-1)), np.int32, len(items))

    def _known(self, items: Iterable[Id] | None) -> list[int]:
        return [] if items is None else list({*map(self._numbers.get, items, repeat(-1))} - {-1})


@dataclass(frozen=True)
class _SavedSourcing(Sourcing):
    new: Array = field(kw_only=True)

    @property
    def is_new(self) -> Array:
        """As the run found it, with its model."""
        return self.new


class _Shelf:
    """One shelf of one arm."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self.needs: dict[str, str] = saved["needs"]
        self._matched = {column: dict(pairs) for column, pairs in saved["matched"].items()}
        self._segments = {
            column: {spelling(name): number for number, name in enumerate(names)}
            for column, names in saved["segments"].items()
        }
        self._settings = SettingArrays(*saved["settings"])
        rules: list[Rule] = [Boost(gains) for gains in saved["boosts"]]
        rules += [Fatigue(penalty, most, None) for penalty, most in saved["fatigue"]]
        rules += [Match(_matrix(*cells)) for cells in saved["holders"]]
        trends = None
        if saved["trends"]:
            counts, extras = saved["trends"]
            unread: dict[str, Any] = dict.fromkeys(Trends._fields)  # only a ranker needs the rest
            trends = Trends(**unread | {"counts": counts, "extras": _matrix(*extras)})
        rerank = Rerank(**saved["rerank"])
        lengths, *others = (Histogram(*one) for one in saved["histograms"])
        self._plan = plan = Plan(
            rerank=rerank,
            depth=saved["depth"],
            seed=saved["seed"],
            sourcing=_SavedSourcing(**saved["sourcing"], trends=trends),
            attributes=Attributes(*saved["attributes"]),
            item_side=ItemSide(*saved["item_side"]),
            population=Population(rerank.min_profile, lengths, tuple(others)),
            in_catalogue=saved["in_catalogue"],
            rules=tuple(rules),
            reserves=tuple(Reserve(*one) for one in saved["reserves"]),
        )
        self._medians = [one.median() or 0.0 for one in (lengths, *others)]
        self._is_quick = not (
            plan.reserves
            or plan.sourcing.only_history
            or self.needs.keys() & {"ignored", "columns"}
            or rerank.adaptation == "fuzzy"
            or self._settings.sees_tastes[0]
        )
        self._gains: dict[tuple[Any, ...], Gains] = {}
        self._of_thread = threading.local()

    def full_list(
        self,
        candidates: Rows,
        history: list[int],
        bars: list[int],
        key: Array,
        ignored: Rows,
        columns: Mapping[str, Any],
    ) -> list[int]:
        """As a batch of one user."""
        if self._plan.sourcing.only_history:
            candidates = candidates.where(np.isin(candidates.items, history))
        values = {
            name: spelling(str(value)) for name, value in columns.items() if value is not None
        }
        if missing := self._matched.keys() - columns.keys():
            raise InputError(f"rules.match reads {sorted(missing)}. Pass them in `columns`.")
        unknown = sum(map(len, self._matched.values()))
        matched = [known.get(values.get(name), unknown) for name, known in self._matched.items()]
        tables = {"blocked": _rows(bars), "fatigue": ignored, "match": _rows(matched)}
        segments = [known.get(values.get(name, ""), -1) for name, known in self._segments.items()]
        batch = UserBatch(
            Users(key, _rows(history)),
            candidates,
            tables,
            segments=np.array(segments, np.int32) if segments else None,
        )
        return BatchReranker(self._plan, batch).lists(self._settings).items[0, 0].tolist()

    def quick_list(
        self, numbers: Array, scores: Array, history: list[int], bars: list[int], key: Array
    ) -> list[int] | None:
        """The same for the common case, in one call of the greedy loop. Otherwise None."""
        if not self._is_quick:
            return None
        plan, (space, lists, pool, marks) = self._plan, self._memory()
        barred = np.array(bars if plan.sourcing.exclude == "none" else bars + history, np.int32)
        _cut(numbers, scores, barred, plan.eligible, marks, pool)
        gains = self._gains_for(history, space.counts)
        if self._settings.noise[0]:
            gains = gains._replace(user_keys=mix(key, plan.seed))
        lists.items.fill(-1)
        extend(lists, pool, MODEL, 0, gains, plan.attributes, space, None)
        found = lists.items[0, 0].tolist()
        return found if found[-1] >= 0 else None

    def _gains_for(self, history: list[int], counts: Array) -> Gains:
        """Users on the same side of every median have the same gains, which are kept."""
        plan = self._plan
        kind: tuple[float, ...] = ()
        if len(history) >= plan.rerank.min_profile:
            own = [len(history), *_entropies_of_one(history, plan.attributes, counts)]
            kind = (*map(operator.ge, own, self._medians), plan.rerank.length_discount and own[0])
        if not (gains := self._gains.get(kind)):
            batch = UserBatch(Users(_NO_KEY, _rows(history)))
            gains = BatchReranker(plan, batch).gains(self._settings)
            if len(self._gains) < _MOST_KINDS:
                self._gains[kind] = gains
        return gains

    def _memory(self) -> tuple[Workspace, Lists, Pool, Array]:
        if not hasattr(self._of_thread, "memory"):
            plan, length = self._plan, self._plan.rerank.count
            self._of_thread.memory = (
                Workspace.allocate(plan.attributes, plan.item_side.caps, plan.depth, length, 1),
                Lists.empty(1, 1, length),
                Pool.empty(np.zeros(1, np.int64), plan.depth)._replace(scaled=False),
                np.zeros(len(plan.eligible), np.int8),
            )
        return self._of_thread.memory


@kernel
def _cut(
    items: Array, scores: Array, barred: Array, eligible: Array, marks: Array, pool: Pool
) -> None:
    """Sort the best items that are not barred into the pool's one row, by insertion.

    If an item comes twice, the row is left empty. `marks` is (items,) zeros, and is left so.
    """
    kept, best, size, repeats = pool.items[0], pool.scores[0], 0, False
    for item in barred:
        marks[item] = _BARRED
    for number in range(len(items)):
        item, score, place = items[number], scores[number], size
        if item < 0 or not eligible[item] or marks[item] == _BARRED:
            continue
        repeats, marks[item] = repeats or marks[item] == _SEEN, _SEEN
        while place and (best[place - 1], -kept[place - 1]) < (score, -item):
            if place < len(kept):
                kept[place], best[place] = kept[place - 1], best[place - 1]
            place -= 1
        if place < len(kept):
            kept[place], best[place], size = item, score, min(size + 1, len(kept))
    for item in barred:
        marks[item] = 0
    for item in items:
        marks[max(item, 0)] = 0
    pool.sizes[0] = 0 if repeats else size


def files_for_serving(
    dataset: "Dataset", plans: "Mapping[Variant, Plan]", solutions: "Mapping[Variant, Solution]"
) -> dict[str, bytes]:
    """What `Reranker.load` reads: arrays, and JSON that refers to them. Nothing is of one user."""
    config, arrays = dataset.job.config, dict[int, tuple[str, Any]]()
    variants: list[dict[str, Any]] = []
    for variant, own in config.variants.items():
        is_later = any(one["arm"] == variant.arm for one in variants)
        settings = solutions[variant].settings.take([-1])
        saved = _saved(dataset, own, plans[variant], settings)
        saved["needs"] |= {"earlier": "shelves"} if is_later else {}
        variants.append(variant._asdict() | saved)
    ids, kind = dataset.item_ids, dataset.inputs.id_types["item"]
    listed, products = ids.filter(dataset.in_catalogue), dataset.inputs.catalogue.products
    experiment = config.experiment and {
        "name": config.experiment.name,
        "arms": {name: {"share": share} for name, share in config.experiment.shares.items()},
    }
    everything = {
        "items": pc.if_else(dataset.in_catalogue, ids, None).to_pylist(),
        "whole_ids": pa.types.is_integer(id_type(kind, fits(listed, kind))),
        "products": list(zip(*(one.to_pylist() for one in products or ()), strict=True)),
        "experiment": experiment,
        "variants": variants,
    }

    def referred(array: Array) -> dict[str, str]:
        return {"$array": arrays.setdefault(id(array), (str(len(arrays)), array))[0]}

    text, file = json.dumps(everything, default=referred).encode(), io.BytesIO()
    np.savez(file, settings=np.frombuffer(text, np.uint8), **dict(arrays.values()))
    return {FILE: file.getvalue()}


def _saved(
    dataset: "Dataset", config: "Config", plan: Plan, settings: SettingArrays
) -> dict[str, Any]:
    """One shelf of one arm, as `_Shelf` reads it."""
    assert plan.read
    sourcing, rules, trends = plan.sourcing, plan.rules, plan.sourcing.trends
    by_user = plan.read.tables.keys() - {"candidates"}
    needs = {_ARGUMENTS.get(name, name): f"the rule {name!r}" for name in sorted(by_user)}
    if settings.noise[0] or any(len(new.items) for new in plan.new_items):
        needs["user"] = "noise that is seeded by the user"
    names = value_names(dataset.job, config, dataset.inputs.catalogue)
    numbers, segments = count(), plan.read.segments
    kept = (
        "eligible",
        "popularity",
        "exclude",
        "only_history",
        "gives_probabilities",
        "fills_by_trends",
    )
    histograms = (plan.population.lengths, *plan.population.entropies)
    return {
        "needs": needs,
        "rerank": plan.rerank.model_dump(),
        "settings": settings,
        "depth": plan.depth,
        "seed": plan.seed,
        "sourcing": {name: getattr(sourcing, name) for name in kept} | {"new": sourcing.is_new},
        "trends": trends and (trends.counts[:1], _cells(trends.extras)),
        "attributes": plan.attributes,
        "item_side": plan.item_side,
        "histograms": [(one.values, one.counts) for one in histograms],
        "in_catalogue": plan.in_catalogue,
        "reserves": plan.reserves,
        "boosts": [gains for rule in rules if (gains := rule.item_gains()) is not None],
        "fatigue": [(rule.penalty, rule.max_shown) for rule in rules if isinstance(rule, Fatigue)],
        "holders": [_cells(rule.holders) for rule in rules if isinstance(rule, Match)],
        "matched": {
            own: list(zip(one.to_pylist(), numbers, strict=False)) for own, one in names.items()
        },
        "segments": {config.users.segment: segments.to_pylist()}
        if config.users and segments
        else {},
    }


def _cells(matrix: sparse.csr_matrix) -> tuple[Any, ...]:
    return matrix.data, matrix.indices, matrix.indptr, matrix.shape


def _matrix(data: Array, indices: Array, starts: Array, shape: list[int]) -> sparse.csr_matrix:
    return sparse.csr_matrix((data, indices, starts), tuple(shape))


def _rows(numbers: Sequence[int] | Array, values: Sequence[float] | Array | None = None) -> Rows:
    """One user's rows, in the order of their items and without unknown ones."""
    items = np.array(numbers, np.int32)
    amounts = np.ones(len(items), np.float32) if values is None else np.array(values, float)
    rows = Rows(np.array([0, len(items)]), items, amounts, np.ones(len(items), bool))
    return rows.sorted_by(items).where(np.sort(items) >= 0)


def _entropies_of_one(profile: list[int], attributes: Attributes, counts: Array) -> list[float]:
    """`profiles.entropies`, without the set-up that only pays for a batch. `counts` are zeros."""
    rows = (np.array((0, len(profile))), np.array(sorted(profile), np.uint32))
    result, met = np.empty((1, len(attributes.starts))), np.empty(len(counts) + 1, np.uint32)
    table = _count_log_count(len(profile).bit_length())
    fill_entropies(*rows, attributes.starts, attributes.values, table, counts, met, result)
    return [round(entropy * 1e6) / 1e6 for entropy in result[0].tolist()]


@cache
def _count_log_count(bits: int) -> Array:
    possible = np.arange(1, 2**bits)
    return np.r_[0, possible * np.log2(possible)]


def _key(user: Id | None) -> Array:
    return hash_ids(pa.array([str(user)]))
