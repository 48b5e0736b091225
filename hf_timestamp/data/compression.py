"""Opens a file that may be compressed."""

import sys
import zipfile
from pathlib import Path
from typing import Any

import fsspec

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zip": "zip"}
LARGEST_WINDOW = 31  # that of `zstd --long=31`, which pyarrow and fsspec both refuse


def _open_zip(path: Path) -> Any:
    """fsspec would read the first of several files, and lose the rest."""
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
    if len(members) != 1:
        raise ValueError(f"{path} holds {len(members)} files. Unpack it, and name the folder.")
    return archive.open(members[0])


def open_decompressed(path: Path, compression: str | None) -> Any:
    """The file's bytes, as a context manager. `compression` is one of the values of `COMPRESSIONS`, or None."""
    if compression is None:
        return path.open("rb")
    if compression == "zip":
        return _open_zip(path)
    if compression == "zstd":
        return zstd.open(path, options={zstd.DecompressionParameter.window_log_max: LARGEST_WINDOW})
    return fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), compression=compression)
