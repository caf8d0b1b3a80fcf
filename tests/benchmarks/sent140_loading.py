"""Time and memory to load a generated Sentiment140 file of 1.6 million rows, and one of a tenth of that.

    python -m tests.benchmarks.sent140_loading

The files follow the real one: Latin-1, sorted by label, 2.4 tweets an author and 13 words a tweet, with a long tail of
both. Each is loaded in a fresh process, up to the token tensors and the clients' splits, with every author as a client
and then with those who have ten tweets. Times leave out the imports; the peak memory includes them.
"""

import argparse
import csv
import logging
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CHUNK = 20_000


def write_tweets(file, rows):
    rng = np.random.RandomState(0)
    sizes = np.minimum(rng.zipf(2.25, rows), 550)
    authors = rng.permutation(np.repeat(np.arange(rows), sizes)[:rows])
    endings = ["", "", "", "", "", "", "", "", ",", ".", "!", "'s", " &amp;"]
    with file.open("w", encoding="latin-1", newline="") as stream:
        writer = csv.writer(stream, quoting=csv.QUOTE_ALL, lineterminator="\n")
        for start in range(0, rows, CHUNK):
            numbers = (rng.zipf(1.25, 25 * CHUNK) % 800_000).tolist()
            words = [f"w{n}é" if n % 997 == 0 else f"Wo{n}{endings[n % len(endings)]}" for n in numbers]
            for offset, length in enumerate(rng.randint(2, 25, min(CHUNK, rows - start))):
                row, text = start + offset, " ".join(words[25 * offset : 25 * offset + length])
                polarity = 0 if 2 * row < rows else 4
                writer.writerow([polarity, row, "Mon Apr 06 22:19:45 PDT 2009", "NO_QUERY", f"u{authors[row]}", text])


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def load(file, min_samples):
    from plfed.data import Natural, Sent140

    logging.disable(logging.WARNING)
    before, wall, cpu = peak_gigabytes(), time.perf_counter(), time.process_time()
    data = Sent140(file, partition=Natural(min_samples=int(min_samples)))
    words = data.info.vocab_size
    print(
        f"{len(data.samples[0]):>9,} rows, {len(data.clients.train):>7,} clients, {words:,} token ids: "
        f"{time.perf_counter() - wall:.1f} s wall, {time.process_time() - cpu:.1f} s CPU, "
        f"peak {peak_gigabytes():.2f} GB ({before:.2f} GB after the imports)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[160_000, 1_600_000])
    parser.add_argument("--load", nargs=2, metavar=("FILE", "MIN_SAMPLES"), help="measure this file, in this process")
    options = parser.parse_args()
    if options.load:
        return load(*options.load)
    with tempfile.TemporaryDirectory() as folder:
        for rows in options.rows:
            write_tweets(file := Path(folder, "training.csv"), rows)
            print(f"{file.stat().st_size / 1e6:.0f} MB", flush=True)
            for min_samples in ("1", "10"):
                subprocess.run([sys.executable, __file__, "--load", file, min_samples], check=True)


if __name__ == "__main__":
    main()
