"""spark-submit [...] jobs/evaluate.py CONFIG: `adaptdiv evaluate` on spark-submit's master."""

import sys

from adaptdiv_spark.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:], "--set", "engine=spark"]))
