"""Figures with letters of significance, as the papers print them."""

from adaptdiv_spark.metrics.results import Results
from adaptdiv_spark.report import number


def cell(results: Results, metric: str, column: int) -> str:
    """A letter for each comparison: a capital for p < 0.001, and a small one for p < 0.05."""
    differences = results.differences(metric, column).values()
    marks = "".join(
        letter.upper() if difference.p_value < 0.001 else letter
        for letter, difference in zip("ab", differences, strict=False)
        if difference.p_value < 0.05
    )
    return f"{number(results.value(metric, column))} {marks}".strip()
