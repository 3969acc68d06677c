"""Continuous batching over a paged cache, with prefix reuse and speculation."""

from transom.engine.engine import Engine, Stats
from transom.engine.request import Constraint, FinishReason, Logprob, Request, Trace, Update
from transom.engine.sampling import Sampling
from transom.engine.scheduler import Limits

__all__ = [
    "Constraint",
    "Engine",
    "FinishReason",
    "Limits",
    "Logprob",
    "Request",
    "Sampling",
    "Stats",
    "Trace",
    "Update",
]
