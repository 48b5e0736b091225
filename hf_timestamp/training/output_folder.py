"""The folder of a training run: never overwritten unasked, and resumed only by the run that made it."""

import json
import shutil
from pathlib import Path
from typing import Any

from .records import RESULTS_FILE, UNFINISHED, read_record, write_record
from .trainer import saved_step

RUN_FILE = "_run.json"
# A new run may not write these again.
_STALE = (
    "model*.safetensors*",
    "adapter_model.safetensors",
    "adapter_config.json",
    "chat_template.jinja",
    RESULTS_FILE,
)


def read_run(folder: str | Path) -> dict[str, Any] | None:
    """The settings of the run that made this checkpoint or its parent folder."""
    folder = Path(folder)
    path = (folder.parent if folder.name.startswith("checkpoint-") else folder) / RUN_FILE
    return read_record(path)


def check_folder(folder: Path, model: str, resume: bool, overwrite: bool) -> None:
    """Refuses early, before any slow step."""
    if resume and overwrite:
        raise ValueError("Give --resume or --overwrite-output-dir, not both.")
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"The output folder {folder} is a file.")
    source = Path(model).resolve()
    if source == folder.resolve() or (source.parent == folder.resolve() and source.name.startswith("checkpoint-")):
        raise ValueError(f"{folder} holds the model to start from. Choose another --output-dir.")
    if not folder.exists() or all(path.name == RUN_FILE + UNFINISHED for path in folder.iterdir()) or overwrite:
        return
    if not resume:
        raise ValueError(
            f"{folder} already exists and is not empty. Add --resume to continue its run, add --overwrite-output-dir "
            "to replace it, or choose another --output-dir."
        )
    if read_run(folder) is None:
        raise ValueError(f"{folder} holds no run to resume. Choose another --output-dir.")


def check_same_run(folder: Path, run: dict[str, Any]) -> None:
    earlier = read_run(folder) or run
    changed = [name for name, value in json.loads(json.dumps(run)).items() if earlier.get(name) != value]
    if changed:
        raise ValueError(
            f"The run in {folder} had another {', '.join(changed)}. Resume it with its own settings, or start a new "
            "run in another --output-dir with this one as --model."
        )


def claim_folder(folder: Path, run: dict[str, Any], resume: bool) -> None:
    """Clears away what this run must not pick up. Files that are not a run's own are left alone."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.glob("checkpoint-*"):
        if path.is_dir() and path.name.removeprefix("checkpoint-").isdigit() and not (resume and saved_step(path)):
            shutil.rmtree(path)
    if not resume:
        for path in [path for pattern in _STALE for path in folder.glob(pattern)]:
            path.unlink()
    write_record(folder / RUN_FILE, run)
