"""`python -m dubito.bench SUITE`: run what a suite's records lack, and print its tables."""

import argparse
import os
from pathlib import Path

from dubito.bench import cost
from dubito.bench.images import run_images
from dubito.bench.quality import QUALITY_SUITES
from dubito.bench.records import Records
from dubito.bench.tables import TABLES


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dubito.bench", description=__doc__)
    parser.add_argument("suite", choices=[*QUALITY_SUITES, "images", "fits", "scaling"])
    parser.add_argument("--data", type=Path, default=os.environ.get("DUBITO_DATA"))
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--only", nargs="+", default=(), help="these tables or runs")
    parser.add_argument("--methods", nargs="+", default=(), help="of dubito's, or peers")
    given = parser.parse_args()
    records = Records(given.out / f"{given.suite}.jsonl")
    if given.suite == "scaling":
        cost.run_scaling(records)
    elif given.data is None or not given.data.is_dir():
        parser.error("give the folder of the public data sets as --data or DUBITO_DATA")
    elif given.suite == "images":
        run_images(given.data, records, given.only, given.methods)
    elif given.suite == "fits":
        cost.run_fits(given.data, records, given.only)
    else:
        QUALITY_SUITES[given.suite].run(given.data, records, given.only, given.methods)
    print(TABLES[given.suite](records.frame()))


if __name__ == "__main__":
    main()
