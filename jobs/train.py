"""spark-submit [...] jobs/train.py CONFIG: `adaptdiv train` on spark-submit's master."""

import sys

from adaptdiv_spark.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:], "--set", "engine=spark"]))
