"""Judges what a rank received from a collective, inside a worker."""

from contextlib import suppress
from dataclasses import replace

import torch

from bench_functions import collectives
from bench_functions.api import Api, Arguments, Recorded
from checker.devices.base import Skip
from checker.dump.model import TensorSpec
from checker.judge.bench import Bench
from checker.judge.comparison import Judge
from checker.judge.trial import Trial, read_real
from checker.plan.case import Case
from checker.plan.collectives import Exchange, Part
from checker.records import CaseResult, SkipReason, Status, Verdict


def judge_exchange(case: Case, exchange: Exchange, standard: str) -> CaseResult:
    verdict = _verdict(case, exchange, standard)
    if verdict.status.is_finding:
        if any(part.named.get("async_op") for part in (exchange.receiver, *exchange.senders)):
            reason = "the output differs, but with async_op=True it may have been dumped before the call had finished"
            raise Skip(SkipReason.CANNOT_REBUILD, reason)
        # Rounding errors are no sign of a missing rank.
        doubted = exchange.doubt and verdict.status is Status.ERROR
        if doubted and not any(_bears_out(case, witness, standard) for witness in exchange.witnesses):
            reason = f"the output differs from what the {exchange.size} dumped ranks give, but {exchange.doubt}"
            raise Skip(SkipReason.CANNOT_REBUILD, reason)
    backward = Verdict.skip(SkipReason.NO_REFERENCE, "the gradient of a collective is not judged")
    ranks = ", ".join(str(sender.rank) for sender in exchange.senders)
    return CaseResult(verdict, backward if case.has_backward else None, [f"judged from what rank {ranks} sent"])


def _read(case: Case, part: Part, spec: TensorSpec) -> torch.Tensor:
    return read_real(replace(case, folder=part.folder), spec)


def _bears_out(case: Case, witness: Exchange, standard: str) -> bool:
    """Only a sum shows that no rank is missing, and only if each rank adds something to it."""
    with suppress(Skip):
        adds = all(spec.min or spec.max for sender in witness.senders for spec in sender.sent)
        sums = _operators(witness.receiver) in (["sum"], ["avg"])
        return adds and sums and _verdict(case, witness, standard).status is Status.PASS
    return False


def _operators(part: Part) -> list[str]:
    """All of them where the dump lost the argument."""
    given = part.named.get("op", None if part.is_primitive else "sum")
    name = given.rpartition(".")[2].lower() if isinstance(given, str) else ""
    if name == "premul_sum":
        raise Skip(SkipReason.CANNOT_REBUILD, "the dump does not hold the factor of a pre-multiplied sum")
    name = {"prod": "product", "mean": "avg"}.get(name, name)
    if name in collectives.REDUCTIONS:
        return [name]
    integers = "float" not in part.sent[0].dtype and "complex" not in part.sent[0].dtype
    return [operator for operator in collectives.REDUCTIONS if integers or not operator.startswith("b")]


def _piece(case: Case, exchange: Exchange, sender: Part) -> torch.Tensor:
    if sender.operation.scatters and len(sender.sent) == exchange.size:
        return _read(case, sender, sender.sent[exchange.position])
    sent = _read(case, sender, sender.sent[0])
    if not sender.operation.scatters:
        return sent
    sizes = sender.named.get("input_split_sizes") or ()
    return collectives.share(sent, exchange.position, exchange.size, sizes).clone()


def _verdict(case: Case, exchange: Exchange, standard: str) -> Verdict:
    receiver = exchange.receiver
    outputs = [_read(case, receiver, spec) for spec in receiver.received]
    pieces = [_piece(case, exchange, sender) for sender in exchange.senders]
    counts, room = [piece.numel() for piece in pieces], sum(output.numel() for output in outputs)
    fits = set(counts) == {room} if receiver.operation.reduces else sum(counts) == room
    if not fits or len({tensor.dtype for tensor in (*pieces, *outputs)}) > 1:
        raise Skip(SkipReason.CANNOT_REBUILD, "the ranks' records differ in size or dtype, so they are not of one call")

    def judged(api: Api) -> Verdict:
        recorded = [Recorded(tuple(output.shape), output.dtype) for output in outputs]
        trial = Trial(case.framework, case.call.api, api, Arguments(list(pieces)), case.seed, recorded)
        return Judge(Bench(trial), standard).forward(outputs)

    if not receiver.operation.reduces:
        return judged(collectives.delivery([output.shape for output in outputs]))
    pieces = [piece.reshape(outputs[0].shape) for piece in pieces]
    verdicts = (judged(collectives.reduction(operator)) for operator in _operators(receiver))
    likeliest = next(verdicts)
    return (
        likeliest
        if not likeliest.status.is_finding
        else next((v for v in verdicts if v.status is Status.PASS), likeliest)
    )
