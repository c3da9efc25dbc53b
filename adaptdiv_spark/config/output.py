"""Where a run is published."""

from pydantic import Field

from adaptdiv_spark.section import Section


class Output(Section):
    """Where runs and models go."""

    path: str = Field("out", min_length=1)
    """A folder or URI."""
    profiles: bool = False
    """Also write each user's length, entropy, quadrant and weight on each attribute."""


class Gates(Section):
    """Checks that a finished run must pass before it is published."""
