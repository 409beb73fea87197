"""Finds the models, the optimizers and the steps of a training loop that does not announce them."""

from functools import cache

from checker.frameworks.base import Framework
from checker.training.loop.base import Loop


@cache
def loop_of(framework: Framework) -> Loop:
    if framework.name == "mindspore":
        from checker.training.loop.mindspore import MindSporeLoop

        return MindSporeLoop(framework)
    from checker.training.loop.pytorch import PyTorchLoop

    return PyTorchLoop(framework)
