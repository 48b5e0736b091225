"""From what a user names (files, a folder, a glob, a Hub data set, an object in memory) to tables."""

import bz2
import codecs
import glob
import gzip
import logging
import lzma
import os
import re
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pandas as pd
import pyarrow as pa

from .tables import FrameTable, Table, dataset_table, parquet_table
from .text_files import DelimitedFile, JsonFile

logger = logging.getLogger(__name__)

FORMATS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")


def _open_zip(path: Path) -> Any:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
    if len(members) != 1:
        raise ValueError(f"{path} holds {len(members)} files. Unpack it, and name the folder.")
    return archive.open(members[0])


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.input_stream, compression="zstd"),
    ".zip": _open_zip,
}


def _format(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in OPENERS else path).suffix.lower()


def _file_table(path: Path, encoding: str) -> Table:
    open_file = partial(OPENERS.get(path.suffix.lower(), partial(open, mode="rb")), path)
    kind = _format(path)
    if kind not in FORMATS:
        raise ValueError(f"{path} has none of the extensions {', '.join(FORMATS)} (before any {', '.join(OPENERS)}).")
    if kind == ".parquet":
        return parquet_table(path, open_file)
    return (DelimitedFile if kind in (".csv", ".tsv") else JsonFile)(path, open_file, encoding)


def _folder_files(folder: Path) -> list[Path]:
    files = sorted(path for path in map(Path, glob.glob(f"{glob.escape(str(folder))}/**", recursive=True)))
    files = [path for path in files if path.is_file()]
    if others := [path.name for path in files if _format(path) not in FORMATS]:
        logger.warning(f"{folder}: left out {len(others):,} files that are not tables, such as {others[0]}.")
    if len(others) == len(files):
        raise ValueError(f"{folder} holds no {', '.join(FORMATS)} file.")
    return [path for path in files if _format(path) in FORMATS]


def _one_split(found: Any, name: str, split: str | None) -> Table:
    if isinstance(found, dict):
        chosen = split or ("train" if "train" in found or len(found) > 1 else next(iter(found)))
        if chosen not in found:
            raise ValueError(f"{name} has the splits {', '.join(found)}. Choose one with --data-split (split=).")
        if len(found) > 1 and split is None:
            logger.warning(f"{name}: reading the split {chosen!r}, of {', '.join(found)}.")
        found = found[chosen]
    return dataset_table(found, name)


def open_tables(data: Any, encoding: str, split: str | None, config: str | None) -> list[Table]:
    try:
        encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise ValueError(f"The encoding {encoding!r} is unknown. Try utf-8, cp1252, latin-1 or utf-16.") from None
    if isinstance(data, pd.DataFrame):
        return [FrameTable(data)]
    if isinstance(data, datasets.Dataset | datasets.IterableDataset | datasets.DatasetDict):
        return [_one_split(data, "the data set", split)]
    if isinstance(data, list | tuple) and data:
        return [table for part in data for table in open_tables(part, encoding, split, config)]
    if not isinstance(data, str | os.PathLike):
        raise TypeError(f"A corpus is a path, a Hub name, a Dataset or a DataFrame, not a {type(data).__name__}.")
    path = Path(data).expanduser()
    if (path / "dataset_dict.json").exists() or ((path / "state.json").exists() and any(path.glob("*.arrow"))):
        return [_one_split(datasets.load_from_disk(path), str(path), split)]
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    files = [file for match in matches for file in (_folder_files(match) if match.is_dir() else [match])]
    if files:
        return [_file_table(file, encoding) for file in dict.fromkeys(files)]
    if _format(path) in FORMATS or not isinstance(data, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", data):
        raise FileNotFoundError(f"No file matches {data}.")
    try:
        return [_one_split(datasets.load_dataset(data, config), data, split)]
    except OSError as error:
        raise FileNotFoundError(f"{data} is not a file or a folder, and the Hub did not give it: {error}") from None
