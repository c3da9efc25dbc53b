"""spark-submit [...] jobs/check.py CONFIG: `adaptdiv check` on spark-submit's master."""

import sys

from adaptdiv_spark.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["check", *sys.argv[1:], "--set", "engine=spark"]))
