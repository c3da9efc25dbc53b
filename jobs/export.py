"""spark-submit [...] jobs/export.py CONFIG PATH: `adaptdiv export` on spark-submit's master."""

import sys

from adaptdiv_spark.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:], "--set", "engine=spark"]))
