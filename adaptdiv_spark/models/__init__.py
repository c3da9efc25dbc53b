"""The candidate models. To add one, write its file and give it a line in `Trainers`."""

from adaptdiv_spark.models.als import Als
from adaptdiv_spark.models.baselines import Popularity, Random
from adaptdiv_spark.models.blend import Blend
from adaptdiv_spark.models.bpr_slim import BprSlim
from adaptdiv_spark.models.ease import Ease
from adaptdiv_spark.models.factorization_machines import Fm, LightFm
from adaptdiv_spark.models.graph import Graph
from adaptdiv_spark.models.item_knn import ItemKnn
from adaptdiv_spark.models.pairwise import Bpr, SoftMargin
from adaptdiv_spark.models.rank_als import RankAls
from adaptdiv_spark.models.recnet import RecNet
from adaptdiv_spark.section import Section


class Trainers(Section):
    """The settings of every model, each under the name that `candidates.model` gives it."""

    blend: Blend = Blend()
    graph: Graph = Graph()
    random: Random = Random()
    popularity: Popularity = Popularity()
    als: Als = Als()
    rank_als: RankAls = RankAls()
    item_knn: ItemKnn = ItemKnn()
    ease: Ease = Ease()
    bpr_slim: BprSlim = BprSlim()
    bpr: Bpr = Bpr()
    soft_margin: SoftMargin = SoftMargin()
    fm: Fm = Fm()
    lightfm: LightFm = LightFm()
    recnet: RecNet = RecNet()
