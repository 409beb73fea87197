"""Statistics of a training job, step by step."""

from checker.training.monitor.monitor import Monitor

__all__ = ["Monitor"]
