"""Captures the set-up of a training run, for `apicheck config`."""

from checker.training.snapshot.capture import Snapshot, snapshot

__all__ = ["Snapshot", "snapshot"]
