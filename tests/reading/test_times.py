from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from adaptdiv_spark import InputError
from adaptdiv_spark.io import times


def seconds(cells, time_format=None, kind=None):
    return times.seconds(pa.chunked_array([cells], kind), time_format, "log.csv", "interactions")


def test_one_instant_in_every_form():
    forms = ["1700006400", "1700006400000", "1700006400000000000", "1.7000064e9", "2023-11-15"]
    forms += ["2023-11-15T01:00:00+01:00", "2023-11-15 00:00:00", "2023-11-15 00:00:00.000 UTC"]
    forms += ["2023-11-15T00:00:00.0000000Z", "2023/11/15", "20231115T000000Z"]
    for column in [forms, *([form] for form in forms)]:
        assert seconds(column) == pytest.approx(1700006400, abs=1e-3)


@pytest.mark.parametrize(
    "pattern",
    ["%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%y%m%d%H%M%S", "%d%m%Y", "%m%d%Y%H%M"],
)
def test_digits_that_read_as_dates_need_a_format(pattern):
    days = [datetime(2024, month, day, tzinfo=UTC) for month, day in ((1, 2), (11, 30), (3, 15))]
    written = [day.strftime(pattern) for day in days]
    assert np.isnan(seconds(written)).all()
    assert np.isnan(seconds([int(text) for text in written])[1])
    assert seconds(written, pattern).tolist() == [day.timestamp() for day in days]
    assert np.isfinite(seconds(written, "%s")).all()


def test_a_file_of_dates_in_digits_is_noticed_among_epochs():
    found = seconds([1700006400] * 500 + [20240101093000])
    assert np.isnan(found).nonzero()[0].tolist() == [500]


@pytest.mark.parametrize(
    "numbers",
    [
        np.arange(1, 3000),
        np.arange(5_826_113, 5_836_113),
        np.arange(20_240_000, 20_250_000),
        np.linspace(8e8, 1.8e9, 5000).round(),
        np.linspace(8e11, 1.8e12, 5000).round(),
    ],
)
def test_counters_and_epochs_keep_their_order(numbers):
    assert (np.diff(seconds(numbers)) > 0).all()


@pytest.mark.parametrize("cell", ["1e30", "-1e30", "inf", "nan", "09:30:00", "now", "01/02/2024"])
def test_what_is_no_instant_is_unread(cell):
    np.testing.assert_array_equal(seconds([cell, "1700006400"]), [np.nan, 1700006400])


def test_a_timestamp_past_the_calendar_is_unread():
    assert np.isnan(seconds([2**62], kind=pa.timestamp("ms"))).all()


@pytest.mark.parametrize("kind", [pa.time64("us"), pa.duration("s"), pa.bool_(), pa.binary()])
def test_a_type_without_a_day_is_refused(kind):
    with pytest.raises(InputError, match="log.csv.*interactions.time"):
        seconds([None], kind=kind)


def test_a_pattern_that_is_none_is_refused():
    with pytest.raises(InputError, match="time_format"):
        seconds(["2024"], "%Q")


@pytest.mark.parametrize(
    ("cell", "utc"),
    [
        ("2024-07-01", "2024-06-30T22:00"),
        ("2024-01-01 10:00:00", "2024-01-01T09:00"),
        (datetime(2024, 1, 1, 10), "2024-01-01T09:00"),
        ("2024-03-31 02:30", "2024-03-31T01:30"),  # clocks skip this hour
        ("2024-10-27 02:30", "2024-10-27T00:30"),  # and show this one twice
        ("2024-01-01T10:00:00Z", "2024-01-01T10:00"),
        ("2024-01-01 10:00:00 UTC", "2024-01-01T10:00"),
        ("1704103200", "2024-01-01T10:00"),
    ],
)
def test_only_times_that_name_no_zone_are_in_the_tables(cell, utc):
    found = times.seconds(pa.chunked_array([[cell]]), None, "", "", "Europe/Paris")
    assert found.astype("M8[s]") == np.datetime64(utc)


def test_a_date_alone_lasts_to_the_end_of_its_day():
    days = times.seconds(pa.chunked_array([["2024-03-30", "2024-03-31"]]), None, "", "", "CET")
    assert (times.last_instants(days, "CET") - days).round().tolist() == [24 * 3600, 23 * 3600]
    hours = days[0] + 3600 * np.arange(3)
    assert times.last_instants(hours, "CET").tolist() == hours.tolist()
