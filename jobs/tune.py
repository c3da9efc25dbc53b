"""spark-submit [...] jobs/tune.py CONFIG: `adaptdiv tune` on spark-submit's master."""

import sys

from adaptdiv_spark.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["tune", *sys.argv[1:], "--set", "engine=spark"]))
