"""The folder of a training run, and the records in it from which the run resumes.

One run holds a folder at a time, and nothing in it goes until the new model is whole.
"""

import hashlib
import inspect
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..modeling.checkpoint_files import (
    ADAPTER_CONFIG,
    CARD,
    CHECKPOINT_FILES,
    MODEL_WEIGHT_FILES,
    checkpoint_files,
    file_digest,
    find_files,
    matching,
)
from ..modeling.configuration_timestamp import TimestampConfig
from ..modeling.hub import is_card_replaceable
from ..modeling.integrations import adapter_config_at

logger = logging.getLogger(__name__)

UNFINISHED = ".part"
RESULTS_FILE = "results.json"
STATE_FILE = "trainer_state.json"

RUN_FILE = "_run.json"
LOCK_FILE = "_lock"
STAGING = "_new"  # holds the new model until it is whole, and the checkpoints of a run that replaces another
_LOGS = (RESULTS_FILE, STATE_FILE, "training_args.bin")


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


def read_run(folder: str | Path) -> dict[str, Any] | None:
    """The settings of the run that made this model or checkpoint."""
    folder = Path(folder)
    in_parent = read_record(folder.parent / RUN_FILE) if folder.name.startswith("checkpoint-") else None
    return read_record(folder / RUN_FILE) or in_parent


def _our_config(folder: Path) -> dict[str, Any] | None:
    with suppress(ValueError, AttributeError):  # a user's own config.json can hold anything
        config = read_record(folder / "config.json")
        if config.get("model_type") == TimestampConfig.model_type:
            return config
    return None


def _checkpoints(folder: Path) -> list[Path]:
    paths = folder.glob("checkpoint-*")
    return [path for path in paths if path.is_dir() and path.name.removeprefix("checkpoint-").isdigit()]


def _own_files(folder: Path) -> set[str]:
    """The files that an earlier run or save wrote here, and that nobody has edited since."""
    run = read_record(folder / RUN_FILE)
    if run is not None and "files" in run:
        digests = {name: digest for name, digest in run["files"].items() if (folder / name).is_file()}
        return {name for name, digest in digests.items() if digest in (None, file_digest(folder / name))}
    if _our_config(folder) is None:
        return set()
    return {*checkpoint_files(folder), *(_LOGS if run is not None else ())}


def _in_the_way(folder: Path) -> list[str]:
    """The user's own files whose names a run needs."""
    code = [path.name for path in Path(inspect.getfile(TimestampConfig)).parent.glob("[a-z]*.py")]
    names = find_files(folder, [*MODEL_WEIGHT_FILES, *CHECKPOINT_FILES, *_LOGS, *code])
    if not (folder / RUN_FILE).exists():
        names |= {path.name for path in _checkpoints(folder) if _our_config(path) is None}
    return sorted(names - _own_files(folder))


def _refuse_own_source(folder: Path, model: str) -> None:
    sources = {"the model to start from": model}
    if base := (_our_config(Path(model)) or {}).get("adapter_base"):
        sources["the base of the adapter to start from"] = str(Path(base["name"], base.get("subfolder", "")))
    replaced = [path.resolve() for path in (*_checkpoints(folder), folder / STAGING)]
    for role, name in sources.items():
        source = Path(name).resolve()
        if source == folder.resolve() or any(source.is_relative_to(path) for path in replaced):
            raise ValueError(f"{folder} holds {role}. Choose another --output-dir.")


def check_folder(folder: Path, model: str, resume: bool, overwrite: bool) -> None:
    """Refuses an output folder in which a run from `model` would lose something. It comes before any slow step."""
    if resume and overwrite:
        raise ValueError("Give --resume or --overwrite-output-dir, not both.")
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ValueError(f"The output folder {folder} is a file.")
    _refuse_own_source(folder, model)
    if all(path.name in (RUN_FILE + UNFINISHED, LOCK_FILE) for path in folder.iterdir()):
        return
    if not resume and not overwrite:
        raise ValueError(
            f"{folder} already exists and is not empty. Add --resume to continue its run, add --overwrite-output-dir "
            "to replace it, or choose another --output-dir."
        )
    if resume and not (folder / RUN_FILE).exists() and not (folder / STAGING / RUN_FILE).exists():
        raise ValueError(f"{folder} holds no run to resume. Choose another --output-dir.")
    if names := _in_the_way(folder):
        raise ValueError(
            f"{folder} holds {', '.join(names)}, which no run wrote, or which someone has edited. A model needs those "
            "names. Move them away, or choose another --output-dir."
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps every other run out. The system frees the lock if this process dies."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise ValueError(f"Another run is writing to {folder}. Wait for it, or choose another --output-dir.") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):
                (folder / LOCK_FILE).unlink()
                if is_new:
                    folder.rmdir()  # only if the run wrote nothing


def working_folder(folder: Path, resume: bool, overwrite: bool) -> Path:
    """Where a run keeps its checkpoints: apart, if it replaces another."""
    replaces = overwrite and folder.exists() and any(path.name != LOCK_FILE for path in folder.iterdir())
    return folder / STAGING if replaces or (resume and (folder / STAGING / RUN_FILE).exists()) else folder


def check_same_run(folder: Path, run: dict[str, Any]) -> None:
    """Refuses to resume the run in `folder` with other settings than its own."""
    earlier = read_run(folder) or run
    changed = [name for name, value in json.loads(json.dumps(run)).items() if earlier.get(name) != value]
    if changed:
        raise ValueError(
            f"The run in {folder} had another {', '.join(changed)}. Resume it with its own settings, or start a new "
            "run in another --output-dir with this one as --model."
        )


def start_run(folder: Path, working: Path, run: dict[str, Any], resume: bool) -> None:
    """Clears away what was saved only in part, and records the run's settings."""
    if (folder / STAGING).exists() and not (resume and working != folder):
        shutil.rmtree(folder / STAGING)
    working.mkdir(parents=True, exist_ok=True)
    for path in _checkpoints(working):
        if saved_step(path) is None:
            shutil.rmtree(path)
    write_record(working / RUN_FILE, (read_record(working / RUN_FILE) or {}) | run)


def _rename_adapter_base(saved: Path, final: Path) -> None:
    if (saved / ADAPTER_CONFIG).exists():
        write_record(saved / ADAPTER_CONFIG, adapter_config_at(saved, str(final.absolute())))


def _move_in(staged: Path, target: Path, is_own: bool) -> None:
    if target.exists() and not is_own:
        kept = target.with_name(f"{target.name}.{file_digest(target)[:8]}")
        logger.warning(f"{target} appeared during the run, and the model needs that name. It is now {kept.name}.")
        target.rename(kept)
    target.parent.mkdir(exist_ok=True, parents=True)
    staged.replace(target)


def finish_run(folder: Path, run: dict[str, Any]) -> None:
    """Puts the whole model that waits in the staging folder in place of the old one."""
    staging = folder / STAGING
    old = _own_files(folder)
    replaces_run = (staging / RUN_FILE).exists()
    checkpoints = _checkpoints(staging)
    _rename_adapter_base(staging, folder)
    files = [path for path in staging.rglob("*") if path.is_file() and not any(map(path.is_relative_to, checkpoints))]
    names = {path.relative_to(staging).as_posix() for path in files} - {RUN_FILE, CARD}
    heavy = matching(names, ["*.safetensors"])  # nobody edits these, and a digest would take long
    digests = {name: None if name in heavy else file_digest(staging / name) for name in sorted(names)}

    if replaces_run:
        for path in _checkpoints(folder):
            shutil.rmtree(path)
    # From here to the end, a run that is killed can be resumed over a mixture of old and new files.
    write_record(folder / RUN_FILE, run | {"files": dict.fromkeys(old | names)})
    for path in checkpoints:
        _rename_adapter_base(path, folder / path.name)
        path.rename(folder / path.name)
    (staging / RUN_FILE).unlink(missing_ok=True)
    for name in names:
        _move_in(staging / name, folder / name, is_own=name in old)
    for name in old - names:
        (folder / name).unlink(missing_ok=True)
    if is_card_replaceable(folder / CARD):
        (staging / CARD).replace(folder / CARD)
    else:
        logger.warning(f"{folder / CARD} is your own, so it stays as it is. Check that it describes the new model.")
    write_record(folder / RUN_FILE, run | {"files": digests})
    shutil.rmtree(staging)
