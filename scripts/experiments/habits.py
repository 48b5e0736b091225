"""A feed in which each reader has an hour of the day, and a half of the week, at which they click."""

import numpy as np
import pandas as pd

TOPICS = {" news": 0.5, " music": 0.0, " sport": -0.5, " travel": -1.0}  # and what each adds to the log-odds
READERS = {"train": 2400, "validation": 200, "heldout": 300}
EVENTS, WEEKS = 48, 12
OWN_HOUR, OWN_WEEKEND, SHARED_HOUR = 2.0, 1.0, 0.5  # in log-odds


def feed(readers: int, seed: int) -> pd.DataFrame:
    """Items shown at random times. Only a reader's earlier clicks, with their times, tell that reader's habits."""
    rng = np.random.default_rng(seed)
    days = np.sort(rng.random((readers, EVENTS))) * 7 * WEEKS  # from a Monday
    topics = rng.integers(len(TOPICS), size=days.shape)
    log_odds = np.array(list(TOPICS.values()))[topics]
    log_odds += OWN_HOUR * np.cos(2 * np.pi * (days - rng.random((readers, 1))))
    log_odds += OWN_WEEKEND * rng.choice([-1, 1], (readers, 1)) * np.where(days % 7 >= 5, 1, -1)
    log_odds += SHARED_HOUR * np.cos(2 * np.pi * (days - 20 / 24))
    return pd.DataFrame(
        {
            "text": np.array(list(TOPICS))[topics].ravel(),
            "timestamp": pd.Timestamp("2024-01-01") + pd.to_timedelta(days.ravel(), unit="D"),
            "reader": np.repeat(np.arange(readers), EVENTS),
            "clicked": (rng.logistic(size=days.shape) < log_odds).ravel(),
        }
    )
