"""`adaptdiv package`: build what spark-submit ships to a cluster."""

import platform
import shlex
import sys
from argparse import Namespace
from pathlib import Path

from adaptdiv_spark.commands.printing import print_table
from adaptdiv_spark.engine.spark.packaging import CODE, ENVIRONMENT, SCRIPT, build
from adaptdiv_spark.extras import require_extra


def main(options: Namespace) -> None:
    require_extra("cluster", ["packaging"], "adaptdiv package")
    folder = Path(options.output)
    build(folder, options.include)
    purposes = {
        SCRIPT: "the script to submit",
        ENVIRONMENT: "the code and its libraries, for --archives",
        CODE: "the code alone, for --py-files, where the cluster has the libraries",
    }
    sizes = {name: f"{(folder / name).stat().st_size / 1e6:.1f} MB" for name in purposes}
    print_table([[folder / name, sizes[name], purposes[name]] for name in purposes], indent=0)
    print(
        f"\nThe cluster must be {platform.system()} on {platform.machine()}, with "
        f"python{sys.version_info.major}.{sys.version_info.minor} on its PATH. Submit with:\n\n"
        "spark-submit --master MASTER \\\n"
        f"  --archives {shlex.quote(f'{folder / ENVIRONMENT}#environment')} \\\n"
        "  --conf spark.log.level=WARN \\\n"
        "  --conf spark.pyspark.python=./environment/python \\\n"
        f"  --conf spark.pyspark.driver.python={shlex.quote(sys.executable)} \\\n"
        f"  {shlex.quote(str(folder / SCRIPT))} run CONFIG"
    )
