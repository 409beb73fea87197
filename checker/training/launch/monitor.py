"""`apicheck monitor`, inside the command."""

from functools import partial
from typing import Any

from checker.frameworks.base import Framework
from checker.training.launch import Launch, Stage, at_exit
from checker.training.loop import loop_of
from checker.training.patches import Patches


def attach(launch: Launch, framework: Framework) -> None:
    launch.tell(Stage.IMPORTED, "no Module or Cell with weights was called")
    loop_of(framework).before_training(partial(_begin, launch, framework))


def _begin(launch: Launch, framework: Framework, called: Any) -> None:
    from checker.training.monitor import Monitor  # the process that starts the ranks need not import it

    loop = loop_of(framework)
    if not (models := loop.models(called)):
        return
    if framework.name == "mindspore":  # its wrappers hold the optimizer too
        models = [loop.unwrapped(model) for model in models]
    is_step_compiled = called is None and not loop.is_differentiating()
    options: dict[str, Any] = ({"keep_compiled": False} if is_step_compiled else {}) | launch.options
    with launch.telling_errors():
        monitor = Monitor(models, **options)
    launch.tell(Stage.WORKED, f"the training process was ended early; its statistics are in {monitor.folder.parent}")
    is_replaced = False

    def replace(trained: Any) -> None:
        """What ran before there was an optimizer was an evaluation, perhaps of another model, and counts no steps."""
        nonlocal is_replaced
        is_replaced = True
        monitor.close()
        _begin(launch, framework, trained)

    def finish() -> None:
        if not is_replaced:
            monitor.close()
            why = monitor.why_nothing()
            launch.tell(Stage.FINISHED, why or f"the statistics are in {monitor.folder.parent}", 2 if why else 0)

    if not loop.optimizers():
        loop.after_next_optimizer(Patches(), partial(loop.before_training, replace, has_optimizer=True))
    at_exit(finish)
