"""`apicheck record` and `apicheck monitor` on scripts that know nothing of them."""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import checker
from tests.monitor.helpers import table

SCRIPTS = Path(__file__).with_name("scripts")
APICHECK = (sys.executable, "-m", "checker")
PYTHON = (sys.executable, "-c")
BOTH = ("monitor", "-o", "monitor", "--", *APICHECK, "record", "-o", "dump")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(checker.__file__).parents[1]))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # msrun starts its workers with the first `python` on PATH, whichever one runs msrun itself.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def apicheck(*words):
    return subprocess.run([*APICHECK, *words], capture_output=True, text=True, timeout=600)


def passes(folder, prefix):
    """By step, the input of each call of a module."""
    found = {}
    for path in sorted(Path(folder).glob("step*/rank0/dump.json")):
        records = json.loads(path.read_text())["data"]
        found[path.parts[-3]] = [body["input_args"][0] for name, body in records.items() if name.startswith(prefix)]
    return found


def monitored_steps(kind):
    return {step for _, step, _ in table(Path("monitor/rank0"), kind)}


def test_trainer_under_accelerate_trains_as_without_us(monkeypatch):
    accelerate = (sys.executable, "-m", "accelerate.commands.launch", "--cpu")
    done = apicheck(*BOTH, "--steps", "1", "--", *accelerate, SCRIPTS / "trainer.py", "out")
    assert done.returncode == 0, done.stderr
    assert monitored_steps("actv") == monitored_steps("exp_avg") == {0, 1, 2}

    monkeypatch.setattr(sys, "argv", ["trainer.py", "out"])
    monkeypatch.setattr(os, "environ", dict(os.environ))  # Trainer leaves its settings there
    script = runpy.run_path(str(SCRIPTS / "trainer.py"))
    with checker.record("block", script["model"], steps=[1]):
        script["trainer"].train()
    embedding = "Module.model.embed_tokens.Embedding.forward"
    assert passes("dump", embedding) == passes("block", embedding)
    assert {step: len(calls) for step, calls in passes("dump", embedding).items()} == {"step1": 2}

    script = runpy.run_path(str(SCRIPTS / "trainer.py"))
    script["trainer"].train()
    assert f"weights {[weight.double().sum().item() for weight in script['model'].parameters()]}" in done.stdout


@pytest.mark.parametrize(("mode", "launcher"), [("PYNATIVE_MODE", "msrun"), ("GRAPH_MODE", "python")])
def test_model_train_trains_as_without_us(mode, launcher, unused_port):
    msrun = (Path(sys.executable).with_name("msrun"), "--worker_num=1", "--local_worker_num=1", "--join=True")
    command = (*msrun, f"--master_port={unused_port}") if launcher == "msrun" else (sys.executable,)
    Path("config.json").write_text('{"start_step": 1, "step_interval": 2}')
    words = ("monitor", "--config", "config.json", *BOTH[1:], "--steps", "2,9")
    done = apicheck(*words, "--", *command, SCRIPTS / "model_train.py", mode)
    assert done.returncode == 0, done.stderr
    assert "the training ended before step 9" in done.stderr
    assert {step: [x["shape"] for x in xs] for step, xs in passes("dump", "Cell.0.Dense.forward").items()} == {
        "step2": [[3, 4]]
    }
    assert monitored_steps("actv") == monitored_steps("grad_reduced") == {1, 3}
    assert float(table(Path("monitor/rank0"), "actv")["input", 3, 0]["norm"]) == 2  # of 4 by 4 halves
    weights = runpy.run_path(str(SCRIPTS / "model_train.py"))["train"]("PYNATIVE_MODE")
    assert f"weights {weights}" in done.stdout


def test_the_first_step_of_mindspore_has_the_call_around_the_model():
    script = """
import mindspore as ms
model = ms.nn.Dense(2, 2)
optimizer = ms.nn.SGD(model.trainable_params())
gradients = ms.grad(lambda x: ms.mint.exp(model(x)), None, optimizer.parameters)
for step in range(2):
    optimizer(gradients(ms.Tensor([[1.0, 2.0]])))
"""
    Path("train.py").write_text(script)
    done = apicheck(*BOTH, "--", sys.executable, "train.py")
    assert done.returncode == 0, done.stderr
    assert [len(calls) for calls in passes("dump", "Mint.exp.0.forward").values()] == [1, 1]
    assert monitored_steps("actv_grad") == {0, 1}


@pytest.fixture
def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_a_finding_and_an_evaluation_before_the_optimizer():
    script = """
import torch
model = torch.nn.Linear(2, 2)
with torch.no_grad():
    model(torch.ones(9, 2)), model(torch.ones(9, 2))
optimizer = torch.optim.SGD(model.parameters())
wrong = torch.library.Library("aten", "IMPL")
wrong.impl("sin", torch.cos, "CPU")
for step in range(2):
    model(torch.ones(1, 2)).sin().sum().backward()
    optimizer.step()
"""
    done = apicheck(*BOTH, "--check", "--steps", "1", "--", *PYTHON, script)
    assert done.returncode == 1, done.stderr
    assert "Tensor.sin.0.forward" in Path("dump/step1/rank0/dump.json").read_text()
    assert monitored_steps("actv") == {0, 1}


def test_the_options_reach_the_recording_and_a_failure_keeps_its_steps():
    Path("kernels.py").write_text("def double(x):\n    return x * 2\n")
    script = """
import kernels, torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
for step in range(2):
    output = model(torch.ones(1, 2))
    kernels.double(output).sum().backward()
    optimizer.step()
exit(9)
"""
    done = apicheck("record", "--task", "md5", "--level", "L1", "--function", "kernels.double", "--", *PYTHON, script)
    assert (done.returncode, "2 steps from step0 to step1" in done.stderr) == (9, True), done.stderr
    assert passes("dump", "Module") == {"step0": [], "step1": []}
    assert ["md5" in x for calls in passes("dump", "Custom.double.0.forward").values() for x in calls] == [True, True]


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        ((*PYTHON, "exit(7)"), 7, "imported neither torch nor mindspore"),
        ((*PYTHON, "import os; os.kill(os.getpid(), 9)"), 137, "nothing was recorded"),
        ((*PYTHON, "import torch"), 2, "nothing was recorded: no model was called"),
        ((sys.executable, "-I", "-c", ""), 2, "no Python of the command saw"),
        (("no-such-program",), 2, "cannot run no-such-program"),
        ((), 2, "name the command after `--`"),
    ],
)
def test_the_exit_status_and_why_nothing_was_recorded(command, status, said):
    done = apicheck("record", "--", *command)
    assert (done.returncode, said in done.stderr) == (status, True), done.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("record", "--steps", "3-1"), "expected whole numbers"),
        (("record", "--steps", "4"), "step4/rank1 holds an earlier dump"),
        (("record", "--check", "--task", "statistics"), "--check judges real tensors"),
        (("monitor", "--config", "missing.json"), "cannot read the monitor's configuration"),
    ],
)
def test_mistakes_are_refused_before_the_command_starts(words, said):
    Path("dump/step4/rank1").mkdir(parents=True)
    done = apicheck(*words, "--", *PYTHON, "print('started')")
    assert (done.returncode, done.stdout, said in done.stderr) == (2, "", True), done.stderr


def test_the_command_keeps_its_environment_its_arguments_and_its_sitecustomize(monkeypatch):
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("print('own')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.path.abspath("own"), os.environ["PYTHONPATH"]]))
    monkeypatch.delenv("TORCH_DEVICE_BACKEND_AUTOLOAD", raising=False)
    script = "import os, sys; print(os.getenv('TORCH_DEVICE_BACKEND_AUTOLOAD'), *sys.argv[1:])"
    done = apicheck("record", "--", *PYTHON, script, "--steps", "--", "run")
    assert done.stdout.splitlines() == ["own", "own", "None --steps -- run"]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_command_once(send):
    script = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print(flush=True)
signal.sigwait([signal.SIGTERM])
exit(6 if signal.sigtimedwait([signal.SIGTERM], 0.5) else 5)
"""
    command = [*APICHECK, "record", "--", *PYTHON, script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        send(process.pid, signal.SIGTERM)
        assert process.wait(120) == 5
