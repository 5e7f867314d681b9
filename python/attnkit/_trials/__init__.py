"""The calls that `python -m attnkit` makes, and their results in plain fp64 arithmetic."""

from attnkit._trials import attention, caches, recurrent

TRIALS = (*attention.TRIALS, *caches.TRIALS, *recurrent.TRIALS)
