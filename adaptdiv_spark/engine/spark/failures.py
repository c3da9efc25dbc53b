"""Turns Spark's failures into our own errors, which have one line and no stack trace."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from py4j.protocol import Py4JError
from pyspark.errors import AnalysisException, ParseException, PySparkException, PythonException

from adaptdiv_spark.engine.spark.tasks import RAISED
from adaptdiv_spark.errors import AdaptdivError, InputError

SPARK_ERRORS = (PySparkException, Py4JError, ConnectionError)

_BAD_DATA = re.compile(
    r"\[(FAILED_READ_FILE\.(CANNOT|PARQUET)|CANNOT_(PARSE|READ_FILE|MERGE|INFER)|CAST_|MALFORMED"
    r"|DIVIDE_BY|INVALID_(PARAM|ARRAY|FORMAT|DATE)|ARITHMETIC_|NUMERIC_|USER_RAISED).*"
)


@contextmanager
def spark_errors(subject: str = "Spark") -> Iterator[None]:
    """A bad file, column or expression raises `InputError`, and any other failure status 1.

    An exception of a task's Python that is not one of ours is a bug, and keeps its trace.
    """
    try:
        yield
    except SPARK_ERRORS as error:
        text = str(error)
        if ours := re.search(re.escape(RAISED) + r"(\[\d, .*\"\])", text):
            status, message = json.loads(ours[1])
            raise (InputError if status == 2 else AdaptdivError)(message) from None
        if isinstance(error, PythonException) and "adaptdiv_spark" in text:
            raise
        if (found := _BAD_DATA.search(text)) or isinstance(
            error, AnalysisException | ParseException
        ):
            cause = found[0] if found else text.strip().splitlines()[0]
            raise InputError(f"{subject}: {cause.split(' SQLSTATE')[0]}") from None
        raise AdaptdivError(f"{subject} failed: {cause_of(error)}.") from error


def cause_of(error: Exception) -> str:
    """The innermost reason that a failure of Spark gives, in one line."""
    reasons = re.findall(r"^(?:Caused by: |: )?[\w.$]*(?:Exception|Error): (.+)", str(error), re.M)
    return (reasons or str(error).strip().splitlines()[:1] or [repr(error)])[-1].rstrip(". ")
