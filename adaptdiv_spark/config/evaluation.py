"""The settings of `evaluate` and `tune`."""

from adaptdiv_spark.section import Section


class Split(Section):
    """How the log is cut into a part to learn from and a part to test on."""


class Evaluate(Section):
    """What `evaluate` measures."""


class Tune(Section):
    """What `tune` searches, and how it picks."""
