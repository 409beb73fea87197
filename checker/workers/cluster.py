"""Finds the devices of a Ray cluster, and keeps a slot on each."""

import logging
import queue
import signal
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import ray

from checker.errors import Cancelled, DeviceError, OptionError
from checker.options import Options
from checker.records import Environment
from checker.workers.remote import POLL, RemoteSlot
from checker.workers.slot import Slot, Stop

RESOURCES = {"npu": "NPU", "cuda": "GPU", "cpu": "CPU"}
MOST_CPU_SLOTS = 16  # of one node, unless --workers asks for more: each slot imports the frameworks
PATIENCE = 45.0  # seconds without any slot. After 60 without its head node, Ray ends the whole process.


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
                return self._idle[kind].get(timeout=POLL)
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
