import numpy as np
import pyarrow as pa
import pytest

from adaptdiv_spark import InputError
from adaptdiv_spark.io.cells import numbers


@pytest.mark.parametrize(
    ("text", "decimal", "expected"),
    [
        ("4,5", None, 4.5),
        ("0,125", None, 0.125),
        ("1.234", None, 1.234),
        ("1,250.75", None, 1250.75),
        ("1.250,75", None, 1250.75),
        ("1,234,567", None, 1234567),
        ("1.234.567", "?", 1234567),
        ("1,234", ".", 1234),
        ("1,234", ",", 1.234),
        ("1.234", ",", 1234),
        ("\u22121\u202f234", None, -1234),
        ("1e-3", None, 0.001),
        ("４．５", None, 4.5),
        ("4,5", ".", np.nan),
        ("1,2,3", None, np.nan),
        ("1_000", None, np.nan),
        (" TRUE ", None, 1),
        (None, None, np.nan),
    ],
)
def test_numbers(text, decimal, expected):
    found = numbers(pa.chunked_array([[text, "no"]]), decimal, "log.csv", "interactions")
    np.testing.assert_array_equal(found, [expected, 0])


@pytest.mark.parametrize(("text", "decimal"), [("1,234", None), ("1,234", "?"), ("1.234", "?")])
def test_a_mark_that_could_group_thousands_is_refused(text, decimal):
    with pytest.raises(InputError, match="interactions.decimal"):
        numbers(pa.chunked_array([[text]]), decimal, "log.csv", "interactions")


def test_a_column_of_dates_is_no_column_of_numbers():
    with pytest.raises(InputError, match="log.csv holds date32.*not numbers"):
        numbers(pa.chunked_array([[1]], pa.date32()), None, "log.csv", "interactions")
