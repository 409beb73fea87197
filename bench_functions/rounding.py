"""Honest kernels differ in where they round. A reference can follow either way, for the two controls."""

from contextvars import ContextVar

# Set while the second control of a row with `Api.two_controls` runs.
ROUNDS_EARLY: ContextVar[bool] = ContextVar("rounds_early", default=False)
