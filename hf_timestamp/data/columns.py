"""Which column of a table has each role."""

import logging
import re
from typing import Any

from ..modeling.time_spellings import is_no_time, read_fields
from .tables import Table

logger = logging.getLogger(__name__)

# In each role, a name of the first group outranks the second.
USUAL_NAMES = {
    "text": ({"text"}, {"body", "content", "message", "fulltext", "tweet", "post", "comment", "review", "article"}),
    "time": (
        {"timestamp"},
        {"time", "date", "datetime", "createdat", "created", "createdutc", "published", "publishedat", "postedat"},
    ),
}


class MissingColumnError(ValueError):
    """A table lacks the column that was named for a `role`."""

    def __init__(self, message: str, role: str = "") -> None:
        super().__init__(message)
        self.role = role


def loose_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def named_columns(text: Any, time: Any) -> list[str]:
    """The names among these two arguments of `load_corpus`."""
    return [name for name in (text, *(time if isinstance(time, list | tuple) else [time])) if isinstance(name, str)]


def _listed(names: Any) -> str:
    return ", ".join(map(repr, list(names)[:40]))


def _option(role: str) -> str:
    if role.startswith("label "):
        return "--label-columns (labels= in Python)"
    role = role.partition(" ")[0]
    return f"--{role.replace('_', '-')}-column ({role}= in Python)"


def find_column(table: Table, sample: dict[str, list[Any]], role: str, wanted: str | int) -> str:
    """The column with this name, whatever its letter case and spaces, or with this number."""
    if isinstance(wanted, int) and str(wanted) not in sample and 0 <= wanted < len(names := table.numbered_columns()):
        return names[wanted]
    wanted = str(wanted)

    def matches(names: Any) -> list[str]:
        return [wanted] if wanted in names else [name for name in names if loose_name(name) == loose_name(wanted)]

    found = matches(sample)
    if not found and re.search(r"\.-?[0-9]+(\.|$)", wanted) and table.has_item(wanted):
        return wanted
    found = found or matches(table.all_columns())
    if len(found) != 1:
        message = f"{table.name} has no column {wanted!r}. Set {_option(role)} to one of {_listed(sample)}."
        raise MissingColumnError(message, role)
    return found[0]


def _kind(values: list[Any]) -> str:
    """A column of mostly dates is "time", one of other strings is "text", and the rest are "other"."""
    texts = [str(value) for value in values if value is not None and not is_no_time(str(value))]
    shapes = list(read_fields(texts))
    if 2 * sum(len(rows) for rows, fields in shapes if fields and "year" in fields) > len(texts):
        return "time"
    wordy = any(fields is None for _, fields in shapes) and any(isinstance(value, str) for value in values)
    return "text" if wordy else "other"


def guess_column(table: Table, sample: dict[str, list[Any]], role: str, taken: list[str]) -> str:
    free = [name for name in sample if name not in taken]
    fitting = [name for name in free if _kind(sample[name]) == role]
    best_names, other_names = USUAL_NAMES[role]
    named = [name for name in free if loose_name(name) in best_names]
    named = named or [name for name in free if loose_name(name) in other_names]
    # A second column of dates is a real rival, whatever its name: only the user knows which time they mean.
    rivals = [name for name in fitting if name not in named] if role == "time" or not named else []
    candidates = named if [loose_name(name) for name in named] == ["timestamp"] else named + rivals
    if len(candidates) != 1:
        raise ValueError(
            f"{table.name}: the {role} column is not obvious. Set {_option(role)} to one of "
            f"{_listed(candidates or sample)}."
        )
    logger.warning(f"{table.name}: taking {candidates[0]!r} as the {role} column.")
    return candidates[0]


def choose_columns(table: Table, wanted: dict[str, Any]) -> dict[str, str]:
    """The table's column for each role. A role whose name is None is guessed."""
    sample = table.sample()
    if not sample:
        raise ValueError(f"{table.name} has no rows.")
    chosen = {role: find_column(table, sample, role, name) for role, name in wanted.items() if name is not None}
    for role in ("time", "text"):
        if role not in chosen:
            chosen[role] = guess_column(table, sample, role, list(chosen.values()))
    return {role: chosen[role] for role in wanted}
