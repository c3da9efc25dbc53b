"""spark-submit [...] jobs/explain.py CONFIG: `adaptdiv explain` on spark-submit's master."""

import sys

from adaptdiv_spark.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["explain", *sys.argv[1:], "--set", "engine=spark"]))
