"""spark-submit [...] jobs/readout.py CONFIG: `adaptdiv readout` on spark-submit's master."""

import sys

from adaptdiv_spark.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["readout", *sys.argv[1:], "--set", "engine=spark"]))
