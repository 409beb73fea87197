"""The MindSpore call that computes what a PyTorch call does."""

from bench_functions.api import Arguments


def to_mindspore(name: str, arguments: Arguments) -> tuple[str, Arguments] | None:
    return None
