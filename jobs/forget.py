"""spark-submit [...] jobs/forget.py CONFIG --users FILE: `adaptdiv forget` on its master."""

import sys

from adaptdiv_spark.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["forget", *sys.argv[1:], "--set", "engine=spark"]))
