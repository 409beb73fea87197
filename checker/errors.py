"""Every error that is meant for a user. Its text names the cause and what to do; commands exit with 2."""


class ApicheckError(Exception):
    """The job could not be done."""


class InputError(ApicheckError):
    """A dump, checkpoint, snapshot or result folder cannot be read."""


class LimitError(InputError):
    """An input is past a stated limit of size or nesting."""


class OptionError(ApicheckError):
    """An option has no valid meaning."""


class DeviceError(ApicheckError):
    """A device, framework or cluster is missing or unusable."""


class NotInstalled(DeviceError):
    """The package that a replay needs is missing."""


class OutputError(ApicheckError):
    """The results cannot be written."""


class ResumeError(OutputError):
    """What the results folder holds of an earlier run is of no use to this one."""


class Cancelled(ApicheckError):
    """The caller stopped the run; it can be resumed."""
