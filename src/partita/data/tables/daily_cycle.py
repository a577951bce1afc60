"""A change of time under which timestamps are spread evenly over the day."""

import numpy as np

from partita.data.columns.base import SECONDS_PER_DAY, SECONDS_PER_HOUR, FloatArray
from partita.data.privacy import MIN_SUBJECT_COUNT, PrivacyPolicy

_HOURS_PER_DAY = 24


def fit_daily_cycle(seconds: FloatArray, policy: PrivacyPolicy) -> list[float]:
    """Return the frequency of each hour in `seconds`, (N,). All rare hours get the same one."""
    hours = seconds // SECONDS_PER_HOUR % _HOURS_PER_DAY
    counts = np.bincount(hours[~np.isnan(hours)].astype(int), minlength=_HOURS_PER_DAY)
    is_shared = np.isin(np.arange(_HOURS_PER_DAY), policy.find_shared_values(hours))
    weights = np.where(is_shared, counts, MIN_SUBJECT_COUNT / 2)
    return (weights / weights.sum()).tolist()


def warp_time(
    seconds: FloatArray, daily_cycle: list[float] | None, is_inverse: bool = False
) -> FloatArray:
    """Stretch each hour by its frequency in `daily_cycle`. Midnight stays where it is."""
    if daily_cycle is None:
        return seconds
    even = np.linspace(0, SECONDS_PER_DAY, _HOURS_PER_DAY + 1)
    stretched = SECONDS_PER_DAY * np.r_[0, np.cumsum(daily_cycle)]
    source, target = (stretched, even) if is_inverse else (even, stretched)
    times = np.where(np.isfinite(seconds), seconds, 0) % SECONDS_PER_DAY
    return seconds + (np.interp(times, source, target) - times)
