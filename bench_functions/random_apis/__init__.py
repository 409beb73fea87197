"""Random APIs, which are judged by tests of their support, distribution and scale."""

from bench_functions.random_apis.mindspore_rows import MINDSPORE
from bench_functions.random_apis.torch_rows import PYTORCH

__all__ = ["MINDSPORE", "PYTORCH"]
