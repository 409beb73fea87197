"""A slot on another host: a Ray actor with an ordinary Slot inside. Files travel with each case."""

import hashlib
import shutil
import socket
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ray

from checker.dump.files import TENSOR_FOLDER, tensor_path
from checker.dump.model import Value, tensor_specs
from checker.errors import ApicheckError, Cancelled, DeviceError, InputError
from checker.judge.task import Task
from checker.plan.case import Case
from checker.plan.collectives import Exchange, Part
from checker.records import Environment
from checker.workers.slot import ForkServers, Slot, Stop

_CHUNK = 16 * 2**20
POLL = 0.2


class Agent:
    """The actor. Ray shows it one device, which is therefore number 0."""

    def __init__(self, kind: str) -> None:
        self._slot = Slot(ForkServers(), kind, 0)
        self._folder = Path(tempfile.mkdtemp(prefix="apicheck-"))
        self._interrupted = self._ticket = -1

    def call(self, ticket: int, method: str, *arguments: Any) -> Any:
        self._ticket = ticket
        try:
            return getattr(self if hasattr(self, method) else self._slot, method)(*arguments)
        except ApicheckError as error:
            return error
        except OSError as error:
            return DeviceError(f"the node {socket.gethostname()} cannot run cases: {error}")

    def interrupt(self, ticket: int) -> None:
        self._interrupted = ticket

    def folder(self) -> Path:
        return self._folder

    def _cancelled(self) -> bool:
        return self._interrupted == self._ticket

    def append(self, name: Path, chunk: bytes) -> None:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (self._folder / name).open("ab") as file:
            file.write(chunk)

    def remove(self, name: str) -> None:
        shutil.rmtree(self._folder / name, ignore_errors=True)

    def describe(self, framework: str) -> Environment:
        return self._slot.describe(framework, self._cancelled)

    def attempt(self, task: Task, threads: int, memory: int) -> Any:
        return self._slot.attempt(task, threads, memory, self._cancelled)


_Agent: Any = ray.remote(Agent)


def _relocated(case: Case, ship: Callable[[Path, Value], Path]) -> Case:
    """The case with each of its dump folders replaced by what `ship` returns for it and the tensors in it."""

    def moved_part(part: Part) -> Part:
        return replace(part, folder=ship(part.folder, (*part.sent, *part.received)))

    def moved(exchange: Exchange, witnesses: Sequence[Exchange] = ()) -> Exchange:
        senders, others = [*map(moved_part, exchange.senders)], [*map(moved, witnesses)]
        return replace(exchange, receiver=moved_part(exchange.receiver), senders=senders, witnesses=others)

    call, exchange = case.call, case.exchange
    values = (call.args, call.kwargs, call.outputs, call.grad_outputs, call.grad_inputs, call.leaf_gradients)
    return replace(case, folder=ship(case.folder, values), exchange=exchange and moved(exchange, exchange.witnesses))


class RemoteSlot(Slot):
    """Raises RayActorError once its actor or node is gone."""

    def __init__(self, kind: str, environments: dict[tuple[str, str], Environment]) -> None:
        self.kind, self._environments = kind, environments
        needs: Any = {"npu": {"resources": {"NPU": 1}}, "cuda": {"num_gpus": 1}, "cpu": {"num_cpus": 1}}[kind]
        options = {"num_cpus": 0, "max_concurrency": 2, "scheduling_strategy": "SPREAD"}
        self.actor = _Agent.options(**options | needs).remote(kind)
        self.started = self.actor.folder.remote().future()
        self._ticket = 0
        self.histories = {}
        self._described: set[str] = set()
        self._references: set[Path] = set()
        self._tensors: set[Path] = set()

    def describe(self, framework: str, cancelled: Stop) -> Environment:
        """The results name one device and one set of versions, so all nodes must have the same."""
        found: Environment = self._call("describe", framework, cancelled=cancelled)
        first = self._environments.setdefault((framework, self.kind), found)
        if found.versions != first.versions or (self.kind != "cpu" and found.device_name != first.device_name):
            both = " and ".join(f"{each.device_name} with {each.versions}" for each in (first, found))
            raise DeviceError(f"the cluster's nodes differ: {both}. Use nodes with the same devices and versions")
        self._described.add(framework)
        return first

    def restart(self, framework: str | None) -> int:
        return self._call("restart", framework)

    def attempt(self, task: Task, threads: int, memory: int, cancelled: Stop) -> Any:
        if task.framework and task.framework not in self._described:
            self.describe(task.framework, cancelled)
        case = _relocated(task.case, partial(self._ship_tensors, cancelled))
        options = replace(task.options, references=tuple(map(self._ship_reference, task.options.references)))
        return self._call("attempt", replace(task, case=case, options=options), threads, memory, cancelled=cancelled)

    def drop_tensors(self) -> None:
        if self._tensors:
            self._tensors.clear()
            self._call("remove", "dumps")

    def close(self) -> None:
        if self.started.done():
            with suppress(ray.exceptions.RayError):
                ray.get(self.actor.call.remote(0, "remove", ""), timeout=2)
        ray.kill(self.actor)

    def _ship_tensors(self, cancelled: Stop, folder: Path, values: Value) -> Path:
        """Returns the dump's folder on the node. A file that cannot be sent is missing there, and its row says so."""
        there = Path("dumps", hashlib.sha256(bytes(folder)).hexdigest()[:16])
        for spec in tensor_specs(values):
            name = there / TENSOR_FOLDER / (spec.data_name or "..")
            if name in self._tensors or name.is_absolute() or ".." in name.parts:
                continue
            self._tensors.add(name)
            with suppress(InputError, OSError), tensor_path(folder, spec).open("rb") as file:
                while chunk := file.read(_CHUNK):
                    self._call("append", name, chunk, cancelled=cancelled)
        return self._call("folder") / there

    def _ship_reference(self, file: str) -> str:
        content = Path(file).read_bytes()
        name = Path(hashlib.sha256(content).hexdigest(), Path(file).name)
        if name not in self._references:
            self._call("append", name, content)
            self._references.add(name)
        return str(self._call("folder") / name)

    def _call(self, method: str, *arguments: Any, cancelled: Stop = lambda: False) -> Any:
        if cancelled():
            raise Cancelled("the run was cancelled")
        self._ticket += 1
        answer = self.actor.call.remote(self._ticket, method, *arguments)
        while not ray.wait([answer], timeout=POLL)[0]:
            if cancelled():
                self.actor.interrupt.remote(self._ticket)
        result = ray.get(answer)
        if isinstance(result, ApicheckError):
            raise result
        return result
