"""spark-submit [...] jobs/recommend.py CONFIG: `adaptdiv recommend` on spark-submit's master."""

import sys

from adaptdiv_spark.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["recommend", *sys.argv[1:], "--set", "engine=spark"]))
