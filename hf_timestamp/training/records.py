"""The small JSON files that a resumed run relies on."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

UNFINISHED = ".part"
RESULTS_FILE = "results.json"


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
