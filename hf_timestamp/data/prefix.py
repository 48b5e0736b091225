"""The rival: the date written as text before each event."""

from datetime import datetime, timedelta
from typing import Any

import numpy as np

from ..modeling.clock import UNKNOWN_TIME
from .timelines import TimelineDataset

PREFIX_FORMATS = ("%Y", "%B %Y", "%Y-%m-%d", "%a %Y-%m-%d %H:%M")


def date_line(time_us: int, date_format: str) -> str:
    return (
        "" if time_us == UNKNOWN_TIME else f"{datetime(1970, 1, 1) + timedelta(microseconds=time_us):{date_format}}\n"
    )


class PrefixDataset(TimelineDataset):
    """The same contexts as `TimelineDataset`, scored on the same tokens, and longer by a line for each event's date.

    The date is never hidden, since people who write dates into prompts do not hide them.
    """

    def __init__(self, *args: Any, date_format: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.date_format = date_format

    def _heads(self, chosen: np.ndarray) -> list[np.ndarray]:
        lines = [date_line(time, self.date_format) for time in self.stamps[chosen].tolist()]
        return [np.array(ids, dtype=np.int64) for ids in self.processor.tokenize(lines)]
