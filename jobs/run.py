"""spark-submit [...] jobs/run.py CONFIG: `adaptdiv run` on spark-submit's master."""

import sys

from adaptdiv_spark.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:], "--set", "engine=spark"]))
