"""`apicheck substitute`, inside the command."""

from contextlib import ExitStack

from checker.frameworks.base import Framework
from checker.training.launch import Launch, Stage, at_exit
from checker.training.substitution import prepare_bench, refuse_adapter
from checker.training.substitution.choice import Tally


def attach(launch: Launch, framework: Framework) -> None:
    options = launch.options
    with launch.telling_errors():
        refuse_adapter([framework])
        prepare_bench(None, options["references"], [framework])
    from checker.training.substitution.substituter import Substituter

    launch.tell(Stage.IMPORTED, "the command's Python was ended before it could count its calls")
    tally, hooks = Tally(options["globs"]), ExitStack()
    hooks.enter_context(Substituter(framework, tally, options["exclude"], options["modules"]).installed())

    def finish() -> None:
        hooks.close()
        if tally.seen:  # the process that starts the ranks makes no call
            launch.tell(Stage.FINISHED, tally.as_text())
        else:
            launch.tell(Stage.STARTED, "the command made no call of torch or mindspore, or was ended early")

    at_exit(finish)
