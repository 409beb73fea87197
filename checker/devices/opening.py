"""Opens a device. MindSpore is imported only when one needs it."""

from checker.devices.base import Device
from checker.errors import DeviceError, NotInstalled


def open_device(framework: str, kind: str, index: int) -> Device:
    try:
        if framework == "pytorch":
            from checker.devices.pytorch import PyTorchDevice

            return PyTorchDevice(kind, index)
        from checker.devices.mindspore import MindSporeDevice
        from checker.devices.msadapter import AdapterDevice, installed_adapter

        if framework == "mindtorch" and (package := installed_adapter()):
            return AdapterDevice(package, kind, index)
        return MindSporeDevice(kind, index)
    except ModuleNotFoundError as error:
        raise NotInstalled(
            f"replaying {framework} calls on the {kind} needs the package {error.name}; install it with pip"
        ) from error
    except DeviceError:
        raise
    except Exception as error:
        raise DeviceError(f"{framework} cannot use {kind}:{index}: {error}") from error
