import pytest
import torch

from bench_functions.api import Arguments
from checker.judge.confirm import JudgeTask
from checker.judge.session import Session
from checker.judge.verdict import decide
from checker.options import Options
from tests.catalogue.samples import cases_in_memory
from tests.kernels.gradient_calls import kernel_calls


@pytest.fixture
def one_thread():
    """On tiny tensors, more threads only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def judge():
    of_graphs = kernel_calls().keys()

    def run(framework, name, arguments, outputs, incoming=(), gradients=()):
        if name.startswith("Primitive.") and name not in of_graphs:  # msprobe loses its attributes
            arguments = Arguments(arguments.args)
        task = JudgeTask(case_of(framework, name, arguments, outputs, incoming, gradients), Options(), None)
        return decide(task.run(Session(task, None)), bool(gradients))

    with cases_in_memory() as case_of:
        yield run
