"""`adaptdiv compile`: compile the kernels now, as an image's build should, so that no run must."""

import logging
from argparse import Namespace

import numpy as np

from adaptdiv_spark import api
from adaptdiv_spark.io.delimited import follow_quotes
from adaptdiv_spark.synthetic import Shop

# The first needs no training. So a run that starts this command beside itself finds re-ranking's
# kernels ready when it has compiled those of training. A large catalogue has kernels of its own.
_TRIALS = [
    (1_000, {"model": "popularity"}),
    (1_000, {}),
    (50_000, {"exclude": "none"}),
    (50_000, {"model": "als"}),
]


def main(options: Namespace) -> None:
    compile_kernels()
    print("The kernels of a default run are compiled for this kind of processor.")


def compile_kernels() -> None:
    """numba compiles a kernel when it is first called, so this makes lists from synthetic logs."""
    columns = {"user": "userId", "item": "offerId", "time": "utcDate"}
    config = {
        "engine": "process",
        "interactions": columns,
        "items": {"item": "offerId"},
        "attributes": {name: {"column": name, "separator": "|"} for name in ("brand", "keywords")},
    }
    follow_quotes(b'"a"\n', ",", np.ones(1, bool))  # only a file with quotes needs this kernel
    logging.disable(logging.WARNING)
    try:
        for items, candidates in _TRIALS:
            shop = Shop.generate(items)
            tables = {"interactions": shop.log(3_000, stretch=3), "items": shop.catalogue}
            with api.recommend(None, config | {"candidates": candidates}, **tables) as result:
                result.lists  # noqa: B018
    finally:
        logging.disable(logging.NOTSET)
