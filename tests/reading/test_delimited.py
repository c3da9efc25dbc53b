"""The text reader against Python's `csv`, and the faults by which rows could vanish."""

import csv
import io
import random

import pytest

from adaptdiv_spark import InputError
from adaptdiv_spark.io.delimited import find_layout, parse
from adaptdiv_spark.io.tables import PairTable
from adaptdiv_spark.io.tally import Tally

HEADER = ["user", "item", "note"]


def read(text, lines_a_chunk=1000, wanted=HEADER, **keys):
    """The rows and the tally."""
    data, table, tally = text.encode(), PairTable(**keys), Tally()
    layout = find_layout(data, "log.csv", "log", table, wanted)
    lines = io.BytesIO(data).readlines()
    chunks = [
        b"".join(lines[at : at + lines_a_chunk]) for at in range(0, len(lines), lines_a_chunk)
    ]
    parts = parse(chunks, layout, wanted, tally, True, True)
    rows = [list(row.values()) for part in parts for row in part.to_pylist()]
    tally.kept = len(rows)
    tally.check("log.csv", "log", table.malformed_share)
    return rows, tally


def tidy(rows):
    """Rows that hold anything, as the reader gives them, in an order of their own."""
    trimmed = ([(cell or "").strip(" \t\r\n") for cell in row] for row in rows)
    return sorted(row for row in trimmed if any(row))


def test_whatever_a_csv_writer_writes_is_read_back():
    chance = random.Random(1)
    pieces = ["a", "é", "7", " ", ",", ";", "\t", '"', "\n", "\r\n", "::", "\\", "'"]
    for _ in range(300):
        rows = [
            ["".join(chance.choices(pieces, k=chance.randrange(4))) for _ in HEADER]
            for _ in range(chance.randrange(8))
        ]
        text, separator = io.StringIO(), chance.choice(",;\t|")
        quoting = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(text, delimiter=separator, quoting=quoting).writerows([HEADER, *rows])
        assert tidy(read(text.getvalue(), chance.randint(1, 9), quoted=True)[0]) == tidy(rows)


def test_any_text_gives_the_rows_of_pythons_csv_or_a_clear_stop():
    chance, stops = random.Random(2), []
    cells = ["a", "b", "é", "", " c"] * 6 + ['"', '"x"', 'x"', '"x', '""', '"x,y"', '"\n"', "\r"]
    for _ in range(1500):
        lines = (",".join(chance.choices(cells, k=3)) for _ in range(chance.randrange(6)))
        body = chance.choice(["\n", "\r\n", "\r"]).join(lines)
        try:
            rows, _ = read(f"user,item,note\n{body}", chance.randint(1, 4))
        except InputError as error:
            stops.append(str(error))
        else:
            expected = csv.reader(io.StringIO(body, newline=""))
            assert tidy(rows) == tidy(row[:3] for row in expected), body
    assert 100 < len(stops) < 750
    assert all("log.quoted" in stop or "log.malformed_share" in stop for stop in stops)


@pytest.mark.parametrize("last", ['"Best ever', 'a screen of 27"', '"'])
@pytest.mark.parametrize("lines_a_chunk", [2, 1000])
def test_two_stray_quotes_never_swallow_the_rows_between_them(last, lines_a_chunk):
    text = 'user,item,note\nu,a,"Great film\n' + "v,b,ok\n" * 5 + f"w,c,{last}\nx,d,ok\n"
    with pytest.raises(InputError, match="log.csv.*Great film.*log.quoted = false"):
        read(text, lines_a_chunk, ["user", "item"], malformed_share=0.5)
    assert len(read(text, quoted=False)[0]) == 8


def test_rows_inside_a_malformed_row_all_count_as_malformed():
    text = 'user,item,note\nu,"a,x\n' + "v,b,ok\n" * 20 + 'w,c,27"\n' + "x,d,ok\n" * 9
    with pytest.raises(InputError, match="22 malformed of 31"):
        read(text, malformed_share=0.2)


def test_reviews_with_line_breaks_are_read_though_one_looks_like_rows():
    reviews = ['"Good\nfun, fast, loud"', '"Dull.\n\nToo long"', '"One\ntwo\nthree"']
    assert len(read("user,item,note\n" + "".join(f"u,a,{text}\n" for text in reviews))[0]) == 3


def test_quotes_never_change_an_id():
    with pytest.raises(InputError, match="Weird Al.*quoted = false"):
        read('user,item,note\nu,"Weird Al" Yankovic,x\n')
    text = 'user::item::note\nu::"std::map"::"a::b"\n'
    assert read(text)[0] == [["u", "std::map", "a::b"]]


@pytest.mark.parametrize(
    "again", ["\ufeffuser,item,note", "USER, Item,note", '\ufeff"user","item","note"']
)
def test_a_repeated_header_is_no_row(again):
    rows, tally = read(f"\ufeffuser,item,note\nu,a,x\n{again}\n\ufeffuser,b,y\n")
    assert rows == [["u", "a", "x"], ["user", "b", "y"]]
    assert tally.left_out == {"repeated header": 1}


@pytest.mark.parametrize("again", ["item,user,note", "note,user,item", "user,day,item,note"])
@pytest.mark.parametrize("wanted", [["user", "item"], ["user"]])
def test_a_second_header_in_another_order_stops(again, wanted):
    with pytest.raises(InputError, match="log.csv has a second header"):
        read(f"user,item,note\nu,a,x\n{again}\nb,v,y\n", wanted=wanted, malformed_share=0.9)


def test_rows_above_the_header_are_no_title():
    text = "ann,a,x\nbob,b,y\nuser,item,note\nzoe,c,z\n"
    with pytest.raises(InputError, match="bob,b,y.*above its header"):
        read(text)
    assert [row[0] for row in read(text, columns=HEADER)[0]] == ["ann", "bob", "zoe"]


@pytest.mark.parametrize("header", ["userId,movieId,text", "user_id:token,ITEM ID,text"])
def test_columns_never_turn_a_header_into_a_row(header):
    with pytest.raises(InputError, match="starts with a header.*log.columns"):
        read(f"{header}\nu,a,x\n", columns=HEADER)
    assert len(read("david,android,x\n", columns=HEADER)[0]) == 1


def test_utf_16_without_a_mark_is_not_read_as_utf_8():
    with pytest.raises(InputError, match="log.encoding"):
        read("user,item,note\nu,a,x\n".encode("utf-16-le").decode())
