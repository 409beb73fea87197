"""Slots on a Ray cluster: one actor for each device or core, with an ordinary Slot inside. No files are shared."""

import hashlib
import logging
import queue
import shutil
import signal
import socket
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray

from checker.dump.files import TENSOR_FOLDER, tensor_path
from checker.dump.model import tensor_specs
from checker.errors import ApicheckError, Cancelled, DeviceError, InputError, OptionError
from checker.options import Options
from checker.records import Environment
from checker.runner.case import Case, Task
from checker.runner.slot import ForkServers, Slot

RESOURCES = {"npu": "NPU", "cuda": "GPU", "cpu": "CPU"}
MOST_CPU_SLOTS = 16  # of one node, unless --workers asks for more: each slot imports the frameworks
PATIENCE = 45.0  # seconds without any slot. After 60 without its head node, Ray ends the whole process.
_CHUNK = 16 * 2**20
_POLL = 0.2

Stop = Callable[[], bool]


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

    def _cancelled(self) -> bool:
        return self._interrupted == self._ticket

    def append(self, name: str, chunk: bytes) -> None:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (self._folder / name).open("ab") as file:
            file.write(chunk)

    def remove(self, name: str) -> None:
        shutil.rmtree(self._folder / name, ignore_errors=True)

    def describe(self, framework: str) -> Environment:
        return self._slot.describe(framework, self._cancelled)

    def attempt(self, task: Task, threads: int, memory: int) -> Any:
        options = replace(task.options, references=tuple(str(self._folder / name) for name in task.options.references))
        task = replace(task, case=replace(task.case, folder=self._folder / "dump"), options=options)
        return self._slot.attempt(task, threads, memory, self._cancelled)


_Agent: Any = ray.remote(Agent)


class RemoteSlot(Slot):
    """Raises RayActorError once its actor or node is gone."""

    def __init__(self, kind: str, environments: dict[tuple[str, str], Environment]) -> None:
        self.kind, self._environments = kind, environments
        needs = {"npu": {"resources": {"NPU": 1}}, "cuda": {"num_gpus": 1}, "cpu": {"num_cpus": 1}}[kind]
        options = {"num_cpus": 0, "max_concurrency": 2, "scheduling_strategy": "SPREAD"}
        self.actor = _Agent.options(**options | needs).remote(kind)
        self.started = self.actor.interrupt.remote(-1).future()
        self._ticket = 0
        self._described: set[str] = set()
        self._references: set[str] = set()
        self._shipped: Case | None = None

    def describe(self, framework: str, cancelled: Stop = bool) -> Environment:
        """The results name one device and one set of versions, so all nodes must have the same."""
        found: Environment = self._call("describe", framework, cancelled=cancelled)
        first = self._environments.setdefault((framework, self.kind), found)
        if found.versions != first.versions or (self.kind != "cpu" and found.device_name != first.device_name):
            both = " and ".join(f"{each.device_name} with {each.versions}" for each in (first, found))
            raise DeviceError(f"the cluster's nodes differ: {both}. Use nodes with the same devices and versions")
        self._described.add(framework)
        return first

    def is_fresh(self, framework: str | None) -> bool:
        return self._call("is_fresh", framework)

    def restart(self, framework: str | None) -> int:
        return self._call("restart", framework)

    def attempt(self, task: Task, threads: int, memory: int, cancelled: Stop) -> Any:
        if task.framework and task.framework not in self._described:
            self.describe(task.framework, cancelled)
        self._ship_tensors(task.case, cancelled)
        options = replace(task.options, references=tuple(map(self._ship_reference, task.options.references)))
        return self._call("attempt", replace(task, options=options), threads, memory, cancelled=cancelled)

    def drop_tensors(self) -> None:
        if self._shipped:
            self._shipped = None
            self._call("remove", "dump")

    def close(self) -> None:
        if self.started.done():
            with suppress(ray.exceptions.RayError):
                ray.get(self.actor.call.remote(0, "remove", ""), timeout=2)
        ray.kill(self.actor)

    def _ship_tensors(self, case: Case, cancelled: Stop) -> None:
        if case is self._shipped:
            return
        call = case.call
        values = (call.args, call.kwargs, call.outputs, call.grad_outputs, call.grad_inputs, call.leaf_gradients)
        for name, spec in {spec.data_name: spec for spec in tensor_specs(values) if spec.data_name}.items():
            if Path(name).is_absolute() or ".." in Path(name).parts:
                continue
            # The worker finds no such file, and gives its row the reason.
            with suppress(InputError, OSError), tensor_path(case.folder, spec).open("rb") as file:
                self._shipped = case
                while chunk := file.read(_CHUNK):
                    self._call("append", f"dump/{TENSOR_FOLDER}/{name}", chunk, cancelled=cancelled)

    def _ship_reference(self, file: str) -> str:
        content = Path(file).read_bytes()
        name = f"{hashlib.sha256(content).hexdigest()}/{Path(file).name}"
        if name not in self._references:
            self._call("append", name, content)
            self._references.add(name)
        return name

    def _call(self, method: str, *arguments: Any, cancelled: Stop = bool) -> Any:
        if cancelled():
            raise Cancelled("the run was cancelled")
        self._ticket += 1
        answer = self.actor.call.remote(self._ticket, method, *arguments)
        while not ray.wait([answer], timeout=_POLL)[0]:
            if cancelled():
                self.actor.interrupt.remote(self._ticket)
        result = ray.get(answer)
        if isinstance(result, ApicheckError):
            raise result
        return result


class Cluster:
    """Lends a slot to each piece of work, and another one if the first dies."""

    def __init__(self, address: str, most_slots: int | None) -> None:
        self._connected_here = not ray.is_initialized()
        if self._connected_here:
            _connect(address)
        self._most_slots = most_slots
        self._lock = threading.Lock()
        self._slots: dict[str, list[RemoteSlot]] = defaultdict(list)
        self._idle: dict[str, queue.Queue[RemoteSlot]] = {kind: queue.Queue() for kind in RESOURCES}
        self._threads = {"cpu": 1}
        self._environments: dict[tuple[str, str], Environment] = {}
        # Cases go to any node, so together they must fit the smallest.
        self.memory = int(min((node["memory"] for node in _nodes() if node.keys() & RESOURCES.values()), default=0))

    def keys(self, framework: str | None, device: str) -> list[tuple[str, int]]:
        """One for each slot that the cluster has room for. Nodes that have joined are taken in."""
        options, nodes = Options(device=device), _nodes()
        if options.device_ids:
            raise OptionError(f"Ray chooses the devices: use --device {options.device_type}, and --workers for fewer")
        kinds = [options.device_type if framework else "cpu"]
        if kinds == ["auto"]:
            kinds = ["npu", "cuda", "cpu"] if framework == "pytorch" else ["npu", "cpu"]
        kind = next((kind for kind in kinds if any(node.get(RESOURCES[kind], 0) >= 1 for node in nodes)), None)
        if kind is None:
            raise DeviceError(f"no node of the Ray cluster has the resource {RESOURCES[kinds[-1]]}")
        room = [(int(node[RESOURCES[kind]]), node.get("CPU", 1)) for node in nodes if node.get(RESOURCES[kind], 0) >= 1]
        wanted = sum(min(slots, self._most_slots or MOST_CPU_SLOTS) if kind == "cpu" else slots for slots, _ in room)
        with self._lock:
            self._threads.setdefault(kind, max(1, min(int(cores // slots) for slots, cores in room)))
            while len(self._slots[kind]) < min(wanted, self._most_slots or wanted):
                self._recruit(kind)
            return [(kind, index) for index in range(len(self._slots[kind]))]

    def run(self, kind: str, work: Callable[[Slot, int, Stop], Any], cancelled: Stop) -> Any:
        for _ in range(len(self._slots[kind]) + 2):  # all the slots of a dead node may be met in turn
            slot = self._borrow(kind, cancelled)
            try:
                try:
                    return work(slot, self._threads[kind], cancelled)
                finally:
                    slot.drop_tensors()
            except ray.exceptions.RayActorError as error:
                last_words = str(error).strip()[-500:]
                with self._lock:
                    ray.kill(slot.actor)
                    self._slots[kind].remove(slot)
                    self._recruit(kind)  # it starts when there is room, as when the node is back
            finally:
                if slot in self._slots[kind]:
                    self._idle[kind].put(slot)
        raise DeviceError(f"the Ray cluster's workers keep dying; is apicheck installed on every node? {last_words}")

    def close(self) -> None:
        for slots in self._slots.values():
            for slot in slots:
                slot.close()
        if self._connected_here:
            ray.shutdown()

    def _recruit(self, kind: str) -> None:
        slot = RemoteSlot(kind, self._environments)
        self._slots[kind].append(slot)
        slot.started.add_done_callback(lambda _: self._idle[kind].put(slot))

    def _borrow(self, kind: str, cancelled: Stop) -> RemoteSlot:
        deadline = time.monotonic() + PATIENCE
        while not cancelled():
            with suppress(queue.Empty):
                return self._idle[kind].get(timeout=_POLL)
            if any(slot.started.done() for slot in tuple(self._slots[kind])):
                deadline = time.monotonic() + PATIENCE
            elif time.monotonic() > deadline:
                raise DeviceError(f"the Ray cluster has had no free {RESOURCES[kind]} for {PATIENCE:.0f} s")
        raise Cancelled("the run was cancelled")


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _connect(address: str) -> None:
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":
            place = urlsplit(address if "://" in address else f"//{address}")
            if not (place.hostname and place.port):
                raise ValueError("give HOST:PORT of the head node, or auto")
            socket.create_connection((place.hostname, place.port), timeout=10).close()  # Ray would try for minutes
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise DeviceError(f"cannot join the Ray cluster at {address}: {error}") from error
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_terminate)  # Ray's own would skip the caller's clean-up
