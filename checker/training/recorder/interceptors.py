"""Each framework's instrument, imported only when it is asked for."""

from checker.frameworks.base import Framework
from checker.training.recorder.listener import Interceptor


def interceptor_of(framework: Framework) -> Interceptor:
    if framework.name == "pytorch":
        from checker.training.recorder.pytorch import PyTorchInstrument

        return PyTorchInstrument(framework)
    from checker.training.recorder.mindspore import MindSporeInstrument, MSAdapterInstrument

    return (MindSporeInstrument if framework.name == "mindspore" else MSAdapterInstrument)(framework)
