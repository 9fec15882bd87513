"""Where the benchmarks leave their full tables."""

import csv
from pathlib import Path

FOLDER = Path(__file__).resolve().parent / "results"


def write_csv(name, header, rows):
    FOLDER.mkdir(exist_ok=True)
    with open(path := FOLDER / f"{name}.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path
