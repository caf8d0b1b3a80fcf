"""Times the loading of a generated table, and the refusal of one that is past the limit of cells.

python -m tests.benchmarks.table_loading write table.csv [--rows 1000000] [--german]
python -m tests.benchmarks.table_loading load table.csv
"""

import argparse
import resource
import time

import numpy as np


def write(path, rows, german):
    """100 sites, an id, eight amounts, a category, a day, a moment and a label. Few cells repeat."""
    rng = np.random.default_rng(0)
    with open(path, "w") as file:
        names = ["site", "id", *(f"test_{i}" for i in range(8)), "ward", "born", "seen", "label"]
        file.write((";" if german else ",").join(names) + "\n")
        for start in range(0, rows, 100_000):
            count = min(100_000, rows - start)
            born = rng.integers(0, 15_000, count).astype("datetime64[D]").tolist()
            seen = rng.integers(15 * 10**8, 17 * 10**8, count).astype("datetime64[s]").tolist()
            for row, amounts in enumerate(rng.normal(500, 100, (count, 8)).round(4).tolist()):
                days = f"{born[row]:%d/%m/%Y},{seen[row]:%d/%m/%Y %H:%M:%S}" if german else f"{born[row]},{seen[row]}"
                line = f"s{row % 100},p{start + row},{','.join(map(str, amounts))},w{row % 7},{days},{row // 100 % 2}\n"
                file.write(line.replace(",", ";").replace(".", ",") if german else line)


def load(path):
    from plfed.data import Table

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9

    imports, wall, cpu = peak(), time.perf_counter(), time.process_time()
    data = Table(path, client_column="site")
    try:
        data.setup()
        outcome = f"{sum(map(len, data.clients.train.values())):,} training rows of {data.info.input_shape[0]} inputs"
    except ValueError as error:
        outcome = str(error)
    print(f"{outcome}: {time.perf_counter() - wall:.1f} s, {time.process_time() - cpu:.1f} s of CPU time")
    print(f"Peak memory {peak():.2f} GB, of which imports took {imports:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["write", "load"])
    parser.add_argument("path")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--german", action="store_true", help="semicolons, decimal commas and dates with the day first")
    options = parser.parse_args()
    write(options.path, options.rows, options.german) if options.action == "write" else load(options.path)
