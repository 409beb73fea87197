"""`apicheck record`, inside the command."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from checker.dump.writer import DumpWriter
from checker.frameworks.base import Framework
from checker.reports.summary import summarise
from checker.training.launch import Launch, Stage, at_exit, is_raising
from checker.training.loop import loop_of
from checker.training.record import Recording

_begun: set[str] = set()  # the launches that record in this process, which may have imported several frameworks


def attach(launch: Launch, framework: Framework) -> None:
    launch.tell(Stage.IMPORTED, "no model was called: a step begins with the call of a Module or Cell that has weights")
    loop_of(framework).before_training(partial(_begin, launch, framework))


def _begin(launch: Launch, framework: Framework, called: Any) -> None:
    if launch.notes in _begun:
        return
    _begun.add(launch.notes)
    launch.tell(Stage.STARTED, "the training process was ended before it had written a step")
    with launch.telling_errors():
        recording = _LaunchedRecording(launch, framework, called)
        recording.__enter__()
    at_exit(recording.finish)


class _LaunchedRecording(Recording):
    """Lasts until its last step is done, or else as long as the process."""

    def __init__(self, launch: Launch, framework: Framework, called: Any) -> None:
        self._launch, self._loop = launch, loop_of(framework)
        models = [self._loop.unwrapped(model) for model in self._loop.models(called)]
        model = models[0] if len(models) == 1 else models or None
        super().__init__(model=model, framework=framework.name, **launch.options)
        self._follows_optimizer = True
        self._last_step = max(launch.options.get("steps", [math.inf]))

    def finish(self) -> None:
        if Recording._current is not self:
            return
        with self._launch.telling_errors():
            self._close(is_raising())
        if not self.dumps:
            self._launch.tell(Stage.ENDED_IDLE, self._why_nothing())
        elif self.run:
            self._launch.tell(Stage.FINISHED, f"the results are in {self.run.folder}", summarise(self.run).exit_status)
        else:
            self._launch.tell(Stage.FINISHED, f"{self._written()} in {self.path}; check with `apicheck run`")
        if self.dumps and self._step <= self._last_step < math.inf:
            self._launch.tell(Stage.FINISHED, f"the training ended before step {self._last_step}")

    def _written(self) -> str:
        """Without `--steps`, the numbers go on from what the folder holds."""
        first, last = (dump.parent.parent.name for dump in (self.dumps[0], self.dumps[-1]))
        return f"{first} is" if first == last else f"{len(self.dumps)} steps from {first} to {last} are"

    def _trained_models(self) -> Sequence[Any]:
        return ()  # the command may go on to train another

    def _after_update(self) -> bool:
        with self._launch.telling_errors():
            is_recorded = super()._after_update()
        if self._step > self._last_step:
            self.finish()
        return is_recorded

    def _open_dump(self) -> DumpWriter:
        writer = super()._open_dump()
        self._launch.tell(Stage.WORKED, f"the training process was ended early; what it recorded is in {self.path}")
        return writer
