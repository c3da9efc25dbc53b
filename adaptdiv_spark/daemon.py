"""The parent of the embedded session's Python workers. It imports once what they all need."""

import gc
import sys
from importlib.util import find_spec

if __name__ == "__main__":
    # Spark puts archives of itself first on the path. Python compiles their modules in each process
    # and lists their contents again for each task, and here the same code is installed anyway.
    archives = [path for path in sys.path if path.endswith(("pyspark.zip", "-src.zip", ".jar"))]
    with_archives, sys.path = sys.path, [path for path in sys.path if path not in archives]
    if find_spec("pyspark") and find_spec("py4j"):
        for path in archives:
            sys.path_importer_cache.pop(path, None)
    else:
        sys.path = with_archives

    from pyspark import daemon, worker  # noqa: F401

    from adaptdiv_spark import api  # noqa: F401

    gc.freeze()  # a worker collects garbage after each task; spare it all these modules
    daemon.manager()
