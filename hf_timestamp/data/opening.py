"""From what a user names (files, a folder, a glob, a Hub data set, an object in memory) to tables."""

import codecs
import glob
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pandas as pd

from ..settings import FILE_ENCODING
from .arrow_tables import dataset_table, parquet_table
from .compression import COMPRESSIONS, open_decompressed
from .delimited_tables import DelimitedFile, Workbook
from .json_tables import JsonFile
from .tables import FrameTable, Table

logger = logging.getLogger(__name__)

JSON_FORMATS = (".json", ".jsonl", ".ndjson")
FORMATS = (".csv", ".tsv", *JSON_FORMATS, ".parquet", ".xlsx", ".txt")
DATASETS = (datasets.Dataset, datasets.IterableDataset, datasets.DatasetDict, datasets.IterableDatasetDict)


@dataclass(frozen=True)
class Opening:
    """How tables are opened. `wanted` has the columns that were named, and the rest are arguments of `load_corpus`."""

    encoding: str = FILE_ENCODING
    split: str | None = None
    config: str | None = None
    header: bool = True
    wanted: Sequence[str] = ()


def _extensions(name: str) -> tuple[str, str | None]:
    """That of the format, and the compression."""
    path = Path(name)
    compression = COMPRESSIONS.get(path.suffix.lower())
    return (path.with_suffix("") if compression else path).suffix.lower(), compression


def _file_table(path: Path, name: str, opening: Opening) -> Table:
    kind, compression = _extensions(name)
    open_file = partial(open_decompressed, path, compression)
    if kind not in FORMATS and compression is None:
        raise ValueError(f"{name} has none of the extensions {', '.join([*FORMATS, *COMPRESSIONS])}.")
    if kind not in FORMATS:
        with DelimitedFile(name, open_file, "latin-1", opening.header).opened() as file:
            start = file.read(100).lstrip(" \t\r\n\xef\xbb\xbf")
        kind = ".parquet" if start.startswith("PAR1") else ".json" if start.startswith(("{", "[")) else ".csv"
    if kind == ".parquet":
        return parquet_table(name, open_file)
    if kind == ".xlsx":
        return Workbook(name, open_file, opening.header, sheet=opening.split)
    if kind in JSON_FORMATS:
        return JsonFile(name, open_file, opening.encoding, path.stat().st_size, opening.wanted)
    return DelimitedFile(name, open_file, opening.encoding, opening.header)


def _is_table(path: Path) -> bool:
    """In a folder, a .txt file is most often a note, and "~$" marks Excel's lock on an open workbook."""
    kind, compression = _extensions(path.name)
    is_known = kind in FORMATS and kind != ".txt" and not path.name.startswith("~$")
    return is_known or (kind == "" and compression not in (None, "zip"))


def _folder_files(folder: Path) -> list[Path]:
    names = glob.glob(f"{glob.escape(str(folder))}/**", recursive=True)  # unlike Path.rglob, it skips hidden files
    files = sorted(Path(name) for name in names if os.path.isfile(name))
    if others := [path.name for path in files if not _is_table(path)]:
        logger.warning(f"{folder}: left out {len(others):,} files that are not tables, such as {others[0]}.")
    if len(others) == len(files):
        raise ValueError(f"{folder} holds no {', '.join(FORMATS[:-1])} file.")
    return list(filter(_is_table, files))


def _one_split(found: Any, name: str, split: str | None) -> Any:
    if not isinstance(found, dict):
        return found
    chosen = split or ("train" if "train" in found or len(found) > 1 else next(iter(found)))
    if chosen not in found:
        raise ValueError(f"{name} has the splits {', '.join(found)}. Choose one with --data-split (split=).")
    if len(found) > 1 and split is None:
        logger.warning(f"{name}: reading the split {chosen!r}, of {', '.join(found)}.")
    return found[chosen]


def _hub_tables(name: str, opening: Opening) -> list[Table]:
    """Where `datasets` has lost the zones of a JSON data set's times, its files are read as they are written."""
    try:
        dataset = _one_split(datasets.load_dataset(name, opening.config), name, opening.split)
    except OSError as error:
        raise FileNotFoundError(f"{name} is not a file or a folder, and the Hub did not give it: {error}") from None
    table = dataset_table(dataset, name)
    if table.columns_that_lost_zones:
        with suppress(OSError):  # as when offline; a `timezone` is then refused
            addresses = datasets.load_dataset_builder(name, opening.config).config.data_files[str(dataset.split)]
            paths = datasets.DownloadManager().download(list(addresses))
            return [_file_table(Path(path), address, opening) for path, address in zip(paths, addresses, strict=True)]
    return [table]


def open_tables(data: Any, opening: Opening) -> list[Table]:
    """A table for each file or data set in `data`, which is that of `load_corpus`."""
    try:
        if codecs.lookup(opening.encoding).name == "utf-8":
            opening = replace(opening, encoding="utf-8-sig")
    except LookupError:
        raise ValueError(
            f"The encoding {opening.encoding!r} is unknown. Try utf-8, cp1252, latin-1 or utf-16."
        ) from None
    if isinstance(data, pd.DataFrame):
        return [FrameTable(data)]
    if isinstance(data, DATASETS):
        return [dataset_table(_one_split(data, "the data set", opening.split), "the data set")]
    if isinstance(data, list | tuple) and data:
        return [table for part in data for table in open_tables(part, opening)]
    if not isinstance(data, str | os.PathLike):
        raise TypeError(f"A corpus is a path, a Hub name, a Dataset or a DataFrame, not a {type(data).__name__}.")
    path = Path(data).expanduser()
    if (path / "dataset_dict.json").exists() or ((path / "state.json").exists() and any(path.glob("*.arrow"))):
        return [dataset_table(_one_split(datasets.load_from_disk(path), str(path), opening.split), str(path))]
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    files = [file for match in matches for file in (_folder_files(match) if match.is_dir() else [match])]
    if files:
        return [_file_table(file, str(file), opening) for file in dict.fromkeys(files)]
    is_hub_name = isinstance(data, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", data)
    if not is_hub_name or path.suffix.lower() in (*FORMATS, *COMPRESSIONS):
        raise FileNotFoundError(f"No file matches {data}.")
    return _hub_tables(str(data), opening)
