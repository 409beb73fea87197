"""Observes what a rank received from a collective, inside a worker."""

from contextlib import suppress
from dataclasses import replace

import torch

from bench_functions import collectives
from bench_functions.api import Api, Arguments, Recorded
from bench_functions.guesses import Guess
from checker.devices.base import Skip
from checker.dump.model import TensorSpec
from checker.judge.bench import Bench, Outcome
from checker.judge.comparison import Comparison, misshapen
from checker.judge.observations import BACKWARD, FORWARD, Basis, Observation, skipped
from checker.judge.session import Session, rebuilding
from checker.judge.trial import Trial, read_real
from checker.plan.case import Case
from checker.plan.collectives import Exchange, Part
from checker.records import SkipReason, Status


def observe_exchange(session: Session, exchange: Exchange) -> None:
    case, standard = session.task.case, session.task.options.standard
    observations = _observe(case, exchange, standard)
    doubt = ""
    if observations[-1].status.is_finding:
        if any(part.may_be_unfinished for part in (exchange.receiver, *exchange.senders)):
            doubt = "with async_op=True the output may have been dumped before the call had finished"
        elif exchange.doubt and not any(_confirms_ranks(case, witness, standard) for witness in exchange.witnesses):
            doubt = f"the bench is of the {exchange.size} dumped ranks, but {exchange.doubt}"
    note = f"judged from what rank {', '.join(str(sender.rank) for sender in exchange.senders)} sent"
    for observation in observations:
        session.keep(replace(observation, doubt=observation.doubt or doubt, notes=[note]))
        unjudged = skipped(BACKWARD, SkipReason.NO_REFERENCE, "the gradient of a collective is not judged")
        session.keep(replace(unjudged, basis=observation.basis))


def _read(case: Case, part: Part, spec: TensorSpec) -> torch.Tensor:
    return read_real(replace(case, folder=part.folder), spec)


def _confirms_ranks(case: Case, witness: Exchange, standard: str) -> bool:
    """Only a sum shows that no rank is missing, and only if each rank adds something to it."""
    with suppress(Skip):
        adds = all(spec.min or spec.max for sender in witness.senders for spec in sender.sent)
        sums = _operators(witness.receiver) in (["sum"], ["avg"])
        return adds and sums and _observe(case, witness, standard)[0].status is Status.PASS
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


def _observe(case: Case, exchange: Exchange, standard: str) -> list[Observation]:
    """One observation for each operator that the call may have had, until one fits."""
    receiver = exchange.receiver
    outputs = [_read(case, receiver, spec) for spec in receiver.received]
    with rebuilding():
        pieces = [_piece(case, exchange, sender) for sender in exchange.senders]
    counts, room = [piece.numel() for piece in pieces], sum(output.numel() for output in outputs)
    fits = set(counts) == {room} if receiver.operation.reduces else sum(counts) == room
    if not fits or len({tensor.dtype for tensor in (*pieces, *outputs)}) > 1:
        score = misshapen(0, outputs[0], pieces[0], "that is not the size or dtype of what the ranks sent")
        return [Observation(FORWARD, scores=[score], doubt="their records may not be of one call")]

    def under(api: Api, basis: Basis) -> Observation:
        recorded = [Recorded(tuple(output.shape), output.dtype) for output in outputs]
        trial = Trial(case.framework, case.call.api, api, Arguments(list(pieces)), case.seed, recorded, basis=basis)
        with rebuilding():
            bench = Bench(trial)
        return Comparison(bench, standard).observe_forward(Outcome(outputs))

    if not receiver.operation.reduces:
        return [under(collectives.delivery([output.shape for output in outputs]), Basis())]
    pieces = [piece.reshape(outputs[0].shape) for piece in pieces]
    operators, observations = _operators(receiver), []
    for rank, operator in enumerate(operators):
        guessed = Basis(rank, f"the dump lost the operator; read as {operator}", Guess(rank, complete=True))
        observations.append(under(collectives.reduction(operator), guessed if len(operators) > 1 else Basis()))
        if observations[-1].status is Status.PASS:
            break
    return observations
