from collections import defaultdict

import numpy as np
import pyarrow as pa
import pytest

from adaptdiv_spark.hashing import hash_ids
from adaptdiv_spark.users import grouping


@pytest.mark.parametrize("kind", [pa.int16(), pa.uint64(), pa.string()])
@pytest.mark.parametrize("blocks", [1, 8])
def test_every_row_reaches_its_users_block_whether_or_not_users_come_in_runs(kind, blocks):
    chance, tables = np.random.default_rng(0), []
    for longest in (1, 30, 1, 9, 400):
        users = np.repeat(chance.integers(0, 40, 50), chance.integers(1, longest + 1, 50))
        ids = [pa.array(own).cast(kind) for own in (users, chance.integers(0, 120, len(users)))]
        tables.append(pa.table([*ids, chance.random(len(users))], ["user", "item", "value"]))
    pieces, found = defaultdict(list), []
    for task in (tables[:1], tables[1:2], tables[2:]):
        for number, piece in grouping.deal(task, blocks):
            pieces[number].append(piece)

    for number, own in pieces.items():
        ids, keys, parts = grouping.group({"log": pa.concat_tables(own)})
        rows, item_ids = parts["log"].rows, parts["log"].item_ids
        assert keys.tolist() == sorted(set(hash_ids(ids).tolist()))
        assert set(grouping.block_numbers(keys, blocks)) == {number}
        places = list(zip(rows.owners, item_ids.take(rows.items).to_pylist(), strict=True))
        assert places == sorted(places)
        found += [(ids[u].as_py(), i, v) for (u, i), v in zip(places, rows.values, strict=True)]

    given = pa.concat_tables(tables).to_pylist()
    assert sorted(found) == sorted((str(r["user"]), str(r["item"]), r["value"]) for r in given)
