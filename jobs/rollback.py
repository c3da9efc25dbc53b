"""spark-submit [...] jobs/rollback.py CONFIG: `adaptdiv rollback` on spark-submit's master."""

import sys

from adaptdiv_spark.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["rollback", *sys.argv[1:], "--set", "engine=spark"]))
