"""The small JSON files that a resumed run relies on."""

import json
from pathlib import Path
from typing import Any

UNFINISHED = ".part"
RESULTS_FILE = "results.json"


def write_record(path: Path, content: Any) -> None:
    """Whole or not at all, even if the process is killed."""
    part = path.with_name(path.name + UNFINISHED)
    part.write_text(json.dumps(content, indent=2), encoding="utf-8")
    part.replace(path)


def read_record(path: Path) -> Any:
    """None if there is no such file."""
    return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else None
