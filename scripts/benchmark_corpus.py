"""Times loading and preparing a synthetic corpus, beside tokenising it alone. Needs Linux, for the memory figures.

python scripts/benchmark_corpus.py --rows 1000000 --formats csv jsonl parquet --repeats 3
"""

import argparse
import os
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

WORDS = (
    "the a of to fix add remove test when model time source query cache index error update docs release user".split()
)
PART_ROWS = 100_000


def write_corpus(path: Path, rows: int) -> None:
    """Posts of 20 words by 5,000 authors, with ISO times in random order."""
    rng, writer = np.random.default_rng(0), None
    for start in range(0, rows, PART_ROWS):
        size = min(PART_ROWS, rows - start)
        part = pd.DataFrame(
            {
                "text": [" ".join(words) for words in rng.choice(WORDS, (size, 20)).tolist()],
                "time": np.datetime_as_string(
                    rng.integers(10**9, 17 * 10**8, size).astype("datetime64[s]"), "s", "UTC"
                ),
                "author": np.char.add("user", rng.integers(5000, size=size).astype(str)),
            }
        )
        if path.suffix == ".csv":
            part.to_csv(path, mode="a", header=not start, index=False)
        elif path.suffix == ".jsonl":
            part.to_json(path, mode="a", orient="records", lines=True)
        else:
            writer = writer or pq.ParquetWriter(path, pa.Schema.from_pandas(part))
            writer.write_table(pa.Table.from_pandas(part))
    if writer:
        writer.close()


def memory_mb(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def measure(path: Path, model: str, rival: bool) -> dict[str, float]:
    """Runs in a fresh process with an empty cache."""
    with tempfile.TemporaryDirectory(dir=path.parent) as cache:
        os.environ |= {"HF_DATASETS_CACHE": cache, "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
        from transformers import AutoTokenizer

        from hf_timestamp import TimelineDataset, TimestampProcessor, load_corpus, split_corpus

        tokenizer = AutoTokenizer.from_pretrained(model)
        processor, heap = TimestampProcessor(tokenizer, [f"user{number}" for number in range(5000)]), [0.0]

        def watch() -> None:
            while True:
                heap[0] = max(heap[0], memory_mb("RssAnon"))
                time.sleep(0.05)

        threading.Thread(target=watch, daemon=True).start()
        started = time.perf_counter()
        corpus = load_corpus(path, text="text", time="time", source="author")
        loaded = time.perf_counter()
        results = {"load s": loaded - started}
        TimelineDataset(split_corpus(corpus, heldout=0, future=0)["train"], processor)
        results["prepare s"] = time.perf_counter() - loaded
        results |= {"peak heap MB": heap[0], "peak resident MB": memory_mb("VmHWM")}
        if rival:
            started = time.perf_counter()
            corpus.map(
                lambda texts: tokenizer(texts, return_attention_mask=False),
                input_columns="text",
                batched=True,
                remove_columns=corpus.column_names,
            )
            results["tokenise alone s"] = time.perf_counter() - started
            results["ratio"] = results["prepare s"] / results["tokenise alone s"]
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", choices=["csv", "jsonl", "parquet"], default=["csv"])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--no-rival", action="store_true", help="do not time tokenising alone")
    options = parser.parse_args()
    table = {}
    for kind in options.formats:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"corpus.{kind}")
            write_corpus(path, options.rows)
            with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
                runs = [pool.submit(measure, path, options.model, not options.no_rival) for _ in range(options.repeats)]
                table[kind] = pd.DataFrame([run.result() for run in runs]).median()
    print(f"{options.rows:,} rows, medians of {options.repeats}\n{pd.DataFrame(table).T.round(2).to_string()}")


if __name__ == "__main__":
    main()
