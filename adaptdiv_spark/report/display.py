"""How the results of the Python calls show in a notebook or a shell."""

from collections.abc import Sequence

from adaptdiv_spark.errors import printable
from adaptdiv_spark.report.page import Table, Verdict


class Displayed:
    """A result that shows as its verdict and tables. As a dataclass it needs `repr=False`."""

    def overview(self) -> tuple[Verdict, Sequence[Table]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return printable(f"<{type(self).__name__}: {self.overview()[0].headline}>")

    def _repr_html_(self) -> str:
        from adaptdiv_spark.report.html import fragment_html

        return fragment_html(*self.overview())
