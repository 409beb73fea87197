"""Runs the call that overflowed again, to tell the model's fault from the kernel's."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from checker.analysis.overflow.result import Overflows
from checker.analysis.overflow.search import MASK, symptoms_of
from checker.analysis.timeline import Record
from checker.dump.model import Dump, tensor_specs
from checker.errors import DeviceError
from checker.judge.task import Lost, Task
from checker.options import Options
from checker.pipeline import run_tasks
from checker.plan.case import Case
from checker.workers.pool import WorkerPool


@dataclass
class _OverflowTask(Task):
    backward: bool
    masked: bool  # an input holds a mask's fill

    def run(self, session: Any) -> Overflows:
        from checker.analysis.overflow.trial import try_case

        return try_case(session, self.backward, self.masked)


def replay_origin(dump: Dump, record: Record | None, device: str, pool: WorkerPool | None) -> tuple[str, str]:
    """`model`, `kernel` or `unknown`, and why."""
    if record is None:
        return "unknown", "There is no single API call to replay."
    if record.is_module:
        return "unknown", "There is no single API call to replay. Dump at level L1 or mix."
    call = record.call if record.backward else replace(record.call, grad_outputs=None, backward_problem=None)
    if problem := call.problem or call.backward_problem:
        return "unknown", f"The call cannot be replayed: {problem}."
    real = all(spec.data_name or 0 in spec.shape for spec in tensor_specs((call.args, call.kwargs, call.grad_outputs)))
    with ExitStack() as stack:
        pool = pool or stack.enter_context(WorkerPool(1))
        try:
            environment = pool.warm(dump.framework, device)
        except DeviceError:
            if not real or device != "auto":
                raise
            environment = None  # the dump itself shows what its device did with these inputs
        case = Case(call.name, call, dump.framework, dump.path.parent, seed=0, replay=True)
        masked = not record.backward and bool(symptoms_of(record.inputs) & MASK)
        framework = dump.framework if environment else None
        task = _OverflowTask(case, Options(device=device), framework, record.backward, masked)
        ((_, result),) = run_tasks(pool, [task], None)
    if isinstance(result, Lost):
        return "unknown", f"The replay failed: {result.message}."
    fault, reason = _conclude(result, real)
    if environment and result.bench is not None:
        where = "the CPU (no accelerator was tested)" if environment.device == "cpu" else environment.device_name
        outcome = {True: "it overflows", False: "it does not overflow", None: f"it did not run: {result.problem}"}
        reason += f" With {environment.framework} on {where} {outcome[result.device]}."
    return fault, reason


def _conclude(result: Overflows, real: bool) -> tuple[str, str]:
    inputs = "the dumped inputs" if real else "inputs synthesised in the dumped ranges"
    if result.bench is None:
        return "unknown", f"The call cannot be replayed: {result.problem}."
    if result.note:
        inputs += f" ({result.note})"
    if result.bench:
        return "model", f"The model's fault: on {inputs} the bench overflows too."
    finite = f"on {inputs} the bench stays finite (at most {result.peak:.5g})."
    if result.device or (real and result.settled):
        return "kernel", f"The kernel's fault: {finite}"
    if real:
        return "unknown", f"Not settled: {finite} The dump lost attributes of the call, which `checker.record` keeps."
    return "unknown", f"Not reproduced: {finite} Dump with task `overflow_check` or `tensor` for the real inputs."
