"""The unit of work that a worker is sent. It holds specs and paths, never tensors."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from checker.dump.dtypes import ITEM_SIZES
from checker.dump.model import Call, Value, tensor_specs
from checker.options import Options
from checker.plan.collectives import Exchange
from checker.records import CaseResult, SkipReason, Verdict

Step = tuple[str, str]  # a device call: its probe ("" for the plain call) and its direction

JUDGE = "checker.judge.replay:judge_case"


@dataclass(slots=True)
class Case:
    call: Call  # the first of the merged calls, at the widest range among them
    framework: str  # the dump's
    folder: Path  # the dump's
    seed: int
    replay: bool  # False: the recorded outputs are judged
    all_real: bool = False  # a tensor without a file is missing, and is not synthesised
    exchange: Exchange | None = None  # of a collective: the other ranks' records

    @property
    def has_backward(self) -> bool:
        return self.call.grad_outputs is not None or self.call.backward_problem is not None

    def unjudged(self, reason: SkipReason, message: str) -> CaseResult:
        verdict = Verdict.skip(reason, message)
        return CaseResult(verdict, verdict if self.has_backward else None)

    @property
    def memory(self) -> int:
        """An estimate in bytes: the tensors on the device, the bench and the control, and their gradients."""
        call = self.call
        copies = len(self.exchange.senders) if self.exchange else 1 if call.grad_outputs is None else 2
        return copies * sum(
            math.prod(spec.shape) * (3 * ITEM_SIZES.get(spec.dtype, 8) + 8)
            for spec in tensor_specs((call.args, call.kwargs, call.outputs))
        )

    @property
    def cost(self) -> float:
        """A rough measure of time. A product of matrices is the root of the product of its three sizes."""
        inputs, outputs = _sizes((self.call.args, self.call.kwargs)), _sizes(self.call.outputs)
        cost = float(sum(inputs) + sum(outputs))
        if len(inputs) > 1 and outputs and outputs[0] not in inputs[:1]:
            cost += math.sqrt(float(inputs[0]) * inputs[1] * outputs[0]) / 500
        return cost if self.call.grad_outputs is None else 3 * cost


def _sizes(value: Value) -> list[int]:
    return sorted((min(math.prod(spec.shape), 2**62) for spec in tensor_specs(value)), reverse=True)


@dataclass(slots=True)
class Task:
    """A worker calls `entry(task, session)` and sends back what it returns."""

    case: Case
    options: Options
    framework: str | None  # what the device runs; None: no device is needed
    entry: str = JUDGE
    extra: Any = None  # for other entries
    # Device calls that are known to kill or hang a worker, and what to report in place of making them.
    faults: dict[Step, str] = field(default_factory=dict)
    isolated: bool = True  # for other entries: a replay gets a worker that has run nothing else
