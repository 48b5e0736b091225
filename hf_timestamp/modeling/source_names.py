"""From the names that users give their sources to rows of the source table."""

import difflib
import re
import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from .sources import UNKNOWN_SOURCE
from .times import as_python, is_missing


def as_name(value: Any) -> str | None:
    """A cell as a string, or None if it is missing. An id that pandas made a float, 7.0, is "7" again."""
    value = as_python(value)
    if is_missing(value):
        return None
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _loosely(name: str) -> str:
    """Without what a trip through a file can change: the Unicode form, spaces around it, and a number's ".0"."""
    return re.sub(r"^(-?[0-9]+)\.0$", r"\1", unicodedata.normalize("NFC", name).strip())


class SourceNames:
    """`names[i]` has the id i + 1. Every other name has the "unknown" id."""

    def __init__(self, names: Sequence[Any]) -> None:
        self.names = [str(as_name(name)) for name in names]
        self._exact = {name: number for number, name in enumerate(self.names, UNKNOWN_SOURCE + 1)}
        self._loose = {_loosely(name): number for name, number in self._exact.items()}
        self._reported: set[str] = set()

    def look_up(self, values: Sequence[Any]) -> np.ndarray:
        """The id of each value, int64."""
        ids = np.full(len(values), UNKNOWN_SOURCE, dtype=np.int64)
        for index, name in enumerate(map(as_name, values)):
            if name is not None:
                ids[index] = self._exact.get(name) or self._loose.get(_loosely(name), UNKNOWN_SOURCE)
        return ids

    def report_unknown(self, values: Sequence[Any]) -> None:
        """Warns of the names that have no embedding, once for each name."""
        unknown = [as_name(value) for value, number in zip(values, self.look_up(values), strict=True) if not number]
        new = [name for name in dict.fromkeys(unknown) if name and name not in self._reported]
        if not new:
            return
        self._reported.update(new)
        if not self.names:
            warnings.warn("This model was converted without sources, so `sources` has no effect.", stacklevel=3)
            return
        by_lower_case = {name.casefold(): name for name in self.names}
        (nearest,) = difflib.get_close_matches(new[0].casefold(), by_lower_case, n=1, cutoff=0)
        others = f" The same goes for {len(new) - 1:,} more." if len(new) > 1 else ""
        warnings.warn(
            f'The model has no embedding for the source {new[0]!r}, and takes it as "unknown". The nearest name that '
            f"it knows is {by_lower_case[nearest]!r}.{others}",
            stacklevel=3,
        )
