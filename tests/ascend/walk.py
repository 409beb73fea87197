"""Holds rows of the catalogue against the vendors' own code: arguments, layouts, shapes and dtypes, but no values."""

import io
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from unittest import mock

import torch

from bench_functions.catalogue import lookup
from checker.dump.describing import describe_arguments
from checker.dump.model import Call
from checker.judge.observe import observe_case
from checker.judge.task import Lost, Task
from checker.judge.verdict import decide
from checker.options import Options
from checker.plan.case import Case
from checker.records import Failure, Score, SkipReason, Status
from checker.scoring.precision import dtype_name
from tests.ascend.calls import by_bare_name
from tests.catalogue.samples import bare, calls_by_bare_name, cases_in_memory, record_of, usual_calls
from tests.kernels.gradient_calls import kernel_calls
from tests.operators.calls import quantised

_OF_VALUES = (Failure.VALUES, Failure.DISTRIBUTION, Failure.SAME_DRAW)
_CALLS_OF_A_ROW = 2
_MOST_ELEMENTS = 100_000  # a few of MindSpore's examples have a real model's size, and would take minutes


@dataclass
class Walked:
    taken: int = 0  # calls that the vendor's code took. It refuses many of the others, which no dump would hold.
    complaints: list[str] = field(default_factory=list)  # about those that it took
    refusals: list[str] = field(default_factory=list)
    has_no_kernel: bool = False


@cache
def _usual_calls():
    torch.manual_seed(0)
    return usual_calls()


def _is_quantised(arguments):
    """Its float32 tensors are then scales, which CANN takes in no other dtype."""
    is_accumulator = bool(arguments.tensors) and arguments.tensors[0].dtype is torch.int32
    return is_accumulator or any(tensor.dtype in (torch.int8, torch.float8_e4m3fn) for tensor in arguments.tensors)


def _any_values(index, tested, *_):
    return Score(index, Status.PASS, "", dtype_name(tested.dtype), tuple(tested.shape))


@dataclass
class RowTask(Task):
    calls: bytes  # saved by torch, since a worker's connection would put tensors in shared memory
    complaint_is_known: bool

    def see_through(self, worker):
        """What an idle kernel leaves unwritten may upset later steps, and a fresh process has zeros there."""
        walked = self._attempt(worker)
        is_untried = not walked.taken and not walked.has_no_kernel
        if is_untried or (walked.complaints and not self.complaint_is_known):
            worker.restart()
            walked = self._attempt(worker)
        return walked

    def _attempt(self, worker):
        answer = worker.attempt(self)
        return Walked(1, [answer.message]) if isinstance(answer, Lost) else answer

    def run(self, session):
        calls, walked = [*torch.load(io.BytesIO(self.calls), weights_only=False), *_usual_calls()], Walked()
        with (
            cases_in_memory() as case_of,
            mock.patch("checker.judge.comparison.score_output", _any_values),
            mock.patch("checker.judge.probes.repeat"),
        ):
            for arguments in self._documented() + calls:
                if (
                    self._walk(session, case_of, arguments, walked)
                    and walked.taken == 1
                    and not _is_quantised(arguments)
                ):
                    halved = [x.bfloat16() if x.dtype == torch.float32 else x for x in arguments.tensors]
                    self._walk(session, case_of, arguments.with_tensors(halved), walked)
                if walked.taken >= _CALLS_OF_A_ROW or (walked.has_no_kernel and len(walked.refusals) > 8):
                    break
        return walked

    def _documented(self):
        if self.framework != "mindspore":
            return []
        from tests.ascend.documented import documented_calls

        return documented_calls(self.case.name)

    def _walk(self, session, case_of, arguments, walked):
        """Whether the vendor's code took the call."""
        if not all(0 < tensor.numel() <= _MOST_ELEMENTS for tensor in arguments.tensors):
            return False
        row = lookup(self.framework, self.case.name)
        try:
            outputs, incoming, gradients = record_of(row, arguments)
        except Exception:
            return False
        # No tensor can hold a larger result in place. That is for CANN to refuse, and the rig checks no arguments.
        is_in_place = self.framework == "mindspore" and row.mutates and self.case.name.endswith("_")
        if is_in_place and torch.is_tensor(outputs[0]) and outputs[0].numel() > arguments.tensors[0].numel():
            return False

        gradients = [] if walked.taken else gradients

        def judge():
            case = replace(
                case_of(self.framework, self.case.name, arguments, outputs, incoming, gradients), replay=True
            )
            options = replace(self.options, probe="none") if walked.taken else self.options
            inner = replace(session, task=replace(self, case=case, options=options), kept=[])
            observe_case(inner)
            return decide(inner.kept, case.has_backward), describe_arguments(case.call)

        result, signature = judge()
        if mistyped := [score for score in result.forward.scores if score.failure is Failure.DTYPE and not score.probe]:
            for score in mistyped:  # a dump has the device's dtypes, and a row may read the call by them
                outputs[score.index] = outputs[score.index].to(getattr(torch, score.tested_dtype))
            result, signature = judge()
        forward = result.forward
        if not any(score.failure is not Failure.RAISED for score in forward.scores):
            walked.refusals.append(f"({signature}): {forward.message}")
            walked.has_no_kernel |= forward.skip_reason is SkipReason.NO_KERNEL
            return False
        walked.taken += 1
        of_values = (*_OF_VALUES, Failure.SHAPE) if row.data_shaped else _OF_VALUES
        for direction, verdict in result.verdicts.items():
            if verdict.skip_reason is SkipReason.INTERNAL or (
                verdict.symptom and verdict.symptom.failure not in of_values
            ):
                walked.complaints.append(f"({signature}) {direction}: {verdict.message}")
        return True


def _saved(calls):
    torch.save(calls, buffer := io.BytesIO())
    return buffer.getvalue()


def walk(rig, framework, names, known=()):
    """What came of each row."""
    options, calls = Options(device="npu:0,1"), calls_by_bare_name().copy()
    for name, arguments in by_bare_name().items():
        calls[name] = [arguments, *calls[name]]
    # Its microscaled call is for an Ascend 950, and the rig is a 910B. torch_npu's meta kernel has our shapes for it.
    swiglu = "NPU.npu_grouped_matmul_swiglu_quant_v2"
    own_calls = kernel_calls() | {swiglu: quantised()[swiglu]}
    tasks = []
    for name in names:
        case = Case(name, Call(name, name), framework, Path(), 0, replay=True)
        tasks.append(RowTask(case, options, framework, _saved(own_calls.get(name) or calls[bare(name)]), name in known))
    return {names[at]: walked for at, walked in filter(None, rig.pool.run(tasks))}
