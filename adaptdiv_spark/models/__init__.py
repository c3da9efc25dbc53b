"""The candidate models. To add one, write its file and give it a line in `Trainers`."""

from adaptdiv_spark.models.als import Als
from adaptdiv_spark.models.baselines import Popularity, Random
from adaptdiv_spark.section import Section


class Trainers(Section):
    """The settings of every model, each under the name that `candidates.model` gives it."""

    random: Random = Random()
    popularity: Popularity = Popularity()
    als: Als = Als()
