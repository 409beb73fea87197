"""What a framework's exception says: that the device faulted, or only that it does not take the call."""

import re

from checker.records import SkipReason

_LONGEST_GIST = 300
_LONGEST_CANN_REASON = 400
# What torch_npu and CANN put around a message. A process id could be taken for one of CANN's codes.
_TRIMMINGS = re.compile(
    r"\[ERROR\] [\d:-]+ \(PID:.*|\[PID: ?\d+\]|\d{4}-\d\d-\d\d-[\d:.]+|\S+\.cpp:\d+ NPU function error:"
    r"|E[A-Z\d]9999: Inner Error!|TraceBack \(most recent call last\):|Rectify the fault based on .*"
    r"|- Ascend Error Message:|\(Please search \"CANN Common Error Analysis.*"
)
_CANN_REASON = re.compile(r"\S*\bE[A-Z\d]\d{4}\b.*")
# A kernel ran and went wrong. Such a message may go on to say that something "is not supported".
_FAULT = re.compile(
    r"CUDA error(?!: out of memory)|illegal (memory access|instruction|address)|misaligned address|device-side assert"
    r"|launch fail|\b(ai|vector) ?(core|vec|cpu)\b.{0,40}(exception|error|abnormal|time ?out)"
    r"|\b507\d{3}\b|\bE[EZ]9999\b|INTERNAL ASSERT(?!.*DispatchStub: )"
    r"|\b(CUBLAS|CUDNN)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)",
    re.IGNORECASE | re.DOTALL,
)
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|bad_alloc|memory (not|isn't) enough", re.IGNORECASE)
_NO_KERNEL = re.compile(
    r"not implemented for|Could not run '|The kernel \w+ unregistered|Create kernelmod for op \w+ failed"
    r"|Not found op \w+ on device|Unsupported op \[|Not implement exception|bprop not defined|must be a type of"
    r"|KernelMod Init Failed|There is no branch to go|should not come here for|derivative for \S+ is not implemented"
    r"|needs to be supplemented with an adapter|The supported input and output data types for|DispatchStub: "
    r"|'s backward, '\w+' only support"
)
# Something that the kernel needs is not installed: NNAL for ATB's operators, CANN's Python packages, or a compiler.
_NOT_INSTALLED = re.compile(
    "cannot open shared object file|Could not load this library|No module named|Ninja is required"
    "|Error building extension"
)
# These words refuse a call only beside the name of a dtype or a device.
_UNSUPPORTED = re.compile(r"(not|n't|un) ?(yet |currently )?(support|implement)|only support", re.IGNORECASE)
_DTYPE_OR_DEVICE = re.compile(
    r"type|float|half|double|complex|\bu?int(\d|eger)|\bbool|\bDT_|device|backend|platform|\b(CPU|GPU|NPU|CUDA|Ascend)",
    re.IGNORECASE,
)
# What a check of the arguments says, before any kernel runs. EZ1001 and 16100x are CANN's codes for such checks.
_BAD_ARGUMENT = re.compile(
    r"contiguous|stride|\bview\b|align|multiple of|divisible|(must|should) (be|have)|expected|\bEZ1001\b|\b16100\d\b",
    re.IGNORECASE,
)


def gist(error: BaseException) -> str:
    """An exception in one line, without MindSpore's rules and C++ stack. CANN's reason, which comes last, is kept."""
    text = " ".join(" ".join(line for line in _text(error).splitlines() if line.strip("- ")).split())
    reason = found[0] if (found := _CANN_REASON.search(text)) else ""
    opening = f"{type(error).__name__}: {text.removesuffix(reason)}"[:_LONGEST_GIST].rstrip(" -")
    return f"{opening} {reason[:_LONGEST_CANN_REASON]}".rstrip()


def _text(error: BaseException) -> str:
    while isinstance(error, OSError) and error.__cause__:  # only the cause names the library that torch_npu lacks
        error = error.__cause__
    return _TRIMMINGS.sub("", str(error).split("C++ Call Stack")[0])


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def refusal(error: Exception) -> SkipReason | None:
    """Why the call cannot run on this device, if the error is a known way to say so."""
    text = _text(error)
    if _FAULT.search(text):
        return None
    if is_out_of_memory(error):
        return SkipReason.RESOURCES
    unsupported = _UNSUPPORTED.search(text) and _DTYPE_OR_DEVICE.search(text)
    if isinstance(error, NotImplementedError) or unsupported or _NO_KERNEL.search(text) or _NOT_INSTALLED.search(text):
        return SkipReason.NO_KERNEL
    return None


def rejects_arguments(error: Exception) -> bool:
    """A device may do so where the arguments are our own: in a probe, or under a guess."""
    text = _text(error)
    checked = isinstance(error, (TypeError, ValueError, AssertionError))
    return not _FAULT.search(text) and bool(checked or _BAD_ARGUMENT.search(text) or _UNSUPPORTED.search(text))
