"""Runs every check that needs a GPU, with no download, and writes a Markdown table of what passed.

It ends within ten minutes: a check that is still running then is stopped, and shown as such.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import torch
from benchmarks.made_up import save_corpus, save_random_llama, word_tokenizer
from benchmarks.timing import in_fresh_process

from hf_timestamp.modeling.hub import markdown_table

ROOT = Path(__file__).resolve().parent.parent
TIME_LIMIT_SECONDS = 570
CARD_MB = 24_000
CUDA_OWN_MB = 2_000  # the context and the allocator's slack, which torch does not count as allocated
MEMORY_RATIO = 1.1


@dataclass(frozen=True)
class Check:
    """A command, and a column of its table with the most that may stand there."""

    name: str
    command: list[str]
    limit: tuple[str, float] | None = None


def save_backbone(size: str, folder: Path) -> str:
    return save_random_llama(size, word_tokenizer(size), folder / size)


def plan(folder: Path, rehearse: bool) -> list[Check]:
    """The checks, the most telling first."""
    data = save_corpus(folder / "corpus.parquet", events=500 if rehearse else 5_000)
    sizes = {size: "tiny" if rehearse else size for size in ("1B", "8B")}
    models = {size: in_fresh_process(save_backbone, size, folder) for size in set(sizes.values())}

    def benchmark(size: str, flags: str, *more: str) -> list[str]:
        place = ["--model", models[sizes[size]], "--data", data, "--source-column", "source"]
        return ["scripts/benchmark.py", *flags.split(), *more, *place, "--csv", str(folder / "table.csv")]

    def tests(selection: str) -> list[str]:
        return ["-m", "pytest", "--quiet", "--numprocesses", "0", "-rs", "tests/test_gpu.py", "-k", selection]

    half = "" if rehearse else "--bf16"
    return [
        Check("Tests", tests("not flash")),
        Check("Flash attention", tests("flash")),
        Check(
            "QLoRA on 8B within 24 GB",
            benchmark("8B", "memory --bases 4-bit --ours-only"),
            limit=("our peak MB", CARD_MB - CUDA_OWN_MB),
        ),
        Check("Memory against PEFT, 1B", benchmark("1B", "memory --bases bfloat16"), limit=("ratio", MEMORY_RATIO)),
        Check("The channel's cost, 1B", benchmark("1B", f"overhead {half} --tokens 512")),
        Check(
            "Training speed, 1B",
            benchmark("1B", f"training {half} --repeats 1 --seconds 3 --setups ours", "Trainer, packed and tuned"),
        ),
    ]


def run(check: Check, table_file: Path, deadline: float, environment: dict[str, str]) -> tuple[str, str]:
    """The check's verdict, and what it printed."""
    if time.monotonic() >= deadline:
        return "not run: out of time", ""
    table_file.unlink(missing_ok=True)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, *check.command]
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **streams) as process:
        try:
            output, _ = process.communicate(timeout=deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "stopped: out of time", process.communicate()[0]
    if process.returncode:
        return "FAILED", output
    if not table_file.exists():
        return ("passed" if " passed" in output else "skipped"), output
    table = pd.read_csv(table_file, index_col=0).fillna("")
    if check.limit is None:
        return "measured", table.to_string()
    column, most = check.limit
    return ("passed" if table[column].max() <= most else "FAILED"), table.to_string()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu_checks.md"))
    parser.add_argument("--rehearse", action="store_true", help="with a tiny model, on a CPU if need be")
    options = parser.parse_args()
    deadline = time.monotonic() + TIME_LIMIT_SECONDS
    if not torch.cuda.is_available() and not options.rehearse:
        parser.error("torch finds no CUDA GPU. --rehearse tries the script itself without one.")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"a CPU ({platform.machine()})"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft", "bitsandbytes"))
    heading = f"# GPU checks\n\n{'A rehearsal on' if options.rehearse else 'On'} {device}, with {libraries}."
    environment = os.environ | ({"GPU_TESTS_ON_CPU": "1"} if options.rehearse else {})
    rows, details = [], []
    with tempfile.TemporaryDirectory() as folder:
        for check in plan(Path(folder), options.rehearse):
            started = time.monotonic()
            verdict, output = run(check, Path(folder, "table.csv"), deadline, environment)
            rows.append([check.name, verdict, round(time.monotonic() - started)])
            details.append(f"## {check.name}\n\n```\n{output[-4000:].strip()}\n```")
            print(*rows[-1], sep="\t", flush=True)
            table = markdown_table(["Check", "Result", "Seconds"], rows)
            options.output.write_text("\n\n".join([heading, table, *details]) + "\n", encoding="utf-8")
    sys.exit(any(verdict not in ("passed", "measured", "skipped") for _, verdict, _ in rows))


if __name__ == "__main__":
    main()
