import sys

from adaptdiv_spark.cli import main

sys.exit(main())
