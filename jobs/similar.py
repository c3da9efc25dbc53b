"""spark-submit [...] jobs/similar.py CONFIG: `adaptdiv similar` on spark-submit's master."""

import sys

from adaptdiv_spark.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["similar", *sys.argv[1:], "--set", "engine=spark"]))
