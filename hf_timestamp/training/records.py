"""The small JSON files that a resumed run relies on."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

UNFINISHED = ".part"
RESULTS_FILE = "results.json"
STATE_FILE = "trainer_state.json"


@contextmanager
def saving_to(folder: Any) -> Iterator[None]:
    """Names the folder and its free space if a save fails. safetensors, tokenizers and torch raise no `OSError`."""
    try:
        yield
    except (ValueError, TypeError, FloatingPointError):
        raise
    except Exception as error:
        existing = next(path for path in (Path(folder), *Path(folder).absolute().parents) if path.exists())
        raise OSError(
            f"Saving to {folder} failed: {error} Its disk has {shutil.disk_usage(existing).free / 1e6:,.0f} MB free. "
            "If that is too little, make room. Earlier saves are kept, and --resume continues a run from the last."
        ) from error


def write_record(path: Path, content: Any) -> None:
    """Whole or not at all, even if the process is killed."""
    part = path.with_name(path.name + UNFINISHED)
    part.write_text(json.dumps(content, indent=2), encoding="utf-8")
    part.replace(path)


def read_record(path: Path) -> Any:
    """None if there is no such file."""
    return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else None


def cached_record_path(folder: Path, name: str, settings: Any) -> Path:
    """The file that keeps the result of a job with this name and these settings, so that a study can resume."""
    key = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()[:16]
    return folder / f"{name}-{key}.json"


def saved_step(checkpoint: str | os.PathLike) -> int | None:
    """The step of a whole checkpoint, or None if its saving was cut short. The state file is written last."""
    try:
        return json.loads(Path(checkpoint, STATE_FILE).read_text(encoding="utf-8"))["global_step"]
    except (OSError, ValueError):
        return None


def last_whole_checkpoint(folder: str | os.PathLike) -> str | None:
    """The folder's latest checkpoint whose saving was not cut short."""
    by_step = {step: str(path) for path in Path(folder).glob("checkpoint-*") if (step := saved_step(path)) is not None}
    return by_step[max(by_step)] if by_step else None
