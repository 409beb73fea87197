"""One rank's CSV and TensorBoard files, and the list of all ranks' first alerts."""

import itertools
import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from checker.errors import OptionError, OutputError
from checker.reports.folder import lock, write_json
from checker.reports.tables import cells, write_csv
from checker.training.monitor.alerts import Alert
from checker.training.monitor.config import Config
from checker.training.monitor.measurements import StepRows
from checker.training.ranks import taking_turns

_STATISTICS = ("min", "max", "mean", "norm", "zeros", "nans")
_COLUMNS = {"attention": ("entropy", "softmax_max"), "linear": ("sr", "kernel_norm")}
_FIRST_ALERTS = ".first_alerts.json"  # also marks a rank's folder as the monitor's


def default_folder() -> Path:
    return Path(os.getenv("MONITOR_OUTPUT_DIR") or "monitor_output")


class Output:
    def __init__(self, out: Path, rank: int, ranks: int) -> None:
        self._rank, self._ranks, self._held = rank, ranks, ExitStack()
        self._events: Any = None
        self._first: dict[str, Alert] = {}
        try:
            out.mkdir(parents=True, exist_ok=True)
            self.folder = self._claim(out)
        except OSError as error:
            self._held.close()
            raise OutputError(f"cannot write to {out}: {error.strerror}") from error

    def _claim(self, out: Path) -> Path:
        """Earlier results move aside. While another monitor writes to `out`, this one takes `out`-2, and so on."""
        for number in itertools.count(1):
            root = out if number == 1 else out.resolve().with_name(f"{out.resolve().name}-{number}")
            folder = root / f"rank{self._rank}"
            folder.mkdir(parents=True, exist_ok=True)
            (folder / ".apicheck.lock").touch()
            with suppress(OutputError):
                self._held.enter_context(lock(folder))
                break
        earlier = [path for path in folder.iterdir() if path.name != ".apicheck.lock"]
        if earlier and not (folder / _FIRST_ALERTS).exists():
            raise OutputError(f"{folder} holds files that are not the monitor's; choose another `out`")
        if earlier:
            (root / "earlier").mkdir(exist_ok=True)
            archive = Path(tempfile.mkdtemp(f"-{folder.name}", time.strftime("%Y%m%d%H%M%S-"), root / "earlier"))
            for path in earlier:
                path.rename(archive / path.name)
        write_json(folder / _FIRST_ALERTS, [])
        if self._rank == 0 and earlier:
            (root / "first_alerts.csv").unlink(missing_ok=True)  # the archived alerts.csv files hold all of it
        return folder

    def prepare(self, config: Config) -> None:
        if "tensorboard" in config.format and self._events is None:
            try:
                from tensorboard.summary.writer.event_file_writer import EventFileWriter
            except ImportError:
                raise OptionError("the format 'tensorboard' needs `pip install tensorboard`") from None
            self._events = EventFileWriter(str(self.folder))
            self._held.callback(self._events.close)

    def write(self, step: int, rows: StepRows, config: Config) -> None:
        shown = {*config.ops, *itertools.chain(*_COLUMNS.values())}
        if "csv" in config.format:
            lines, number = defaultdict(list), f".{config.ndigits}g"
            for (_, kind, name, micro_step), row in rows:
                texts = {op: format(row[op], "d" if op == "nans" else number) for op in shown.intersection(row)}
                values = [texts.get(op, "") for op in _COLUMNS.get(kind, _STATISTICS)]
                lines[kind].append(",".join((cells(*name.split(":", 1), step, micro_step), *values)))
            for kind, some in lines.items():
                self._append(kind, ("vpp_stage", "name", "step", "micro_step", *_COLUMNS.get(kind, _STATISTICS)), some)
        if "tensorboard" in config.format:
            from tensorboard.compat.proto.event_pb2 import Event

            event = Event(step=step, wall_time=time.time())
            for (_, kind, name, micro_step), row in rows:
                stem = f"{name}{f':{micro_step}' if micro_step else ''}/rank{self._rank}/{kind}"
                for op in shown.intersection(row):
                    event.summary.value.add(tag=f"{stem}_{op}", simple_value=row[op])
            self._events.add_event(event)

    def write_alerts(self, alerts: Sequence[Alert]) -> None:
        self._append("alerts", Alert._fields, (cells(*alert) for alert in alerts))
        if all(alert.rule in self._first for alert in alerts):
            return
        self._first = {alert.rule: alert for alert in reversed(alerts)} | self._first
        write_json(self.folder / _FIRST_ALERTS, list(self._first.values()))
        root = self.folder.parent
        with taking_turns(root / "first_alerts.csv"):
            files = filter(Path.exists, (root / f"rank{rank}" / _FIRST_ALERTS for rank in range(self._ranks)))
            first = [alert for path in files for alert in json.loads(path.read_bytes())]
            write_csv(root / "first_alerts.csv", Alert._fields, sorted(first, key=lambda alert: alert[:5]))

    def close(self) -> None:
        self._held.close()

    def _append(self, kind: str, header: Sequence[str], lines: Iterable[str]) -> None:
        path = self.folder / f"{kind}.csv"
        if not path.exists():
            write_csv(path, header, ())
        with path.open("a", encoding="utf-8", newline="") as file:
            file.write("\r\n".join(lines) + "\r\n")
