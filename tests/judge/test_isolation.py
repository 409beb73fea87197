import csv
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from checker import check
from checker.errors import Cancelled, DeviceError, OutputError
from checker.records import SkipReason, Status
from checker.workers.pool import WorkerPool
from tests.dumps import call, tensor, write_dump
from tests.processes import gone, until

KERNELS = str(Path(__file__).with_name("kernels.py"))
PLANTED = {"framework": "pytorch", "references": KERNELS, "device": "cpu"}


def planted(name, *extra, shape=(4, 32), backward=False, number=0):
    x = tensor(shape, dtype="torch.float32", requires_grad=backward)
    return call(f"Planted.{name}.{number}", [x, *extra], [x], grads=[x] if backward else None)


def test_a_crash_a_hang_and_an_exception_each_cost_one_row(judged):
    calls = planted("crash"), planted("hang", backward=True), planted("raises"), planted("right", backward=True)
    crash, hang, raises, right = judged(*calls, timeout=2, **PLANTED).values()
    assert (crash.forward.status, crash.forward.message) == (Status.ERROR, "the device crashed with SIGSEGV")
    assert (hang.forward.status, hang.backward.status) == (Status.PASS, Status.ERROR)
    assert "hung" in hang.backward.message
    assert (raises.status, raises.forward.message) == (Status.ERROR, "the device raised RuntimeError: launch failed")
    assert (right.forward.status, right.backward.status) == (Status.PASS, Status.PASS)


def test_a_worker_killed_from_outside_costs_nothing(judged, tmp_path):
    (result,) = judged(planted("killed_once", str(tmp_path / "mark")), **PLANTED).values()
    assert result.status is Status.PASS


def test_a_kernel_that_switches_subnormals_off_does_not_blind_the_scorer(judged):
    x = tensor([8], 1e-40, 2e-40, dtype="torch.float32")
    (result,) = judged(call("Planted.flushes.0", [x], [x]), **PLANTED).values()
    assert result.forward.scores[0].metrics.max_relative_error == 1


def test_a_wrong_dtype_or_shape_is_an_error(judged):
    dtype, shape = judged(planted("wrong_dtype"), planted("wrong_shape"), **PLANTED).values()
    assert dtype.forward.message == "output 0: has dtype float16, expected float32"
    assert shape.forward.message == "output 0: has shape (1, 32), expected (4, 32)"


@pytest.mark.parametrize(
    ("name", "probe", "status"),
    [
        ("ignores_strides", "layout", Status.ERROR),
        ("changes_input", "layout", Status.ERROR),
        ("drops_tail", "shapes", Status.ERROR),
        ("drops_nan", "values", Status.WARNING),
    ],
)
def test_each_probe_finds_what_a_plain_replay_cannot(judged, name, probe, status):
    calls = planted(name), planted("right", backward=True)
    assert [result.status for result in judged(*calls, probe="none", **PLANTED).values()] == [Status.PASS] * 2
    assert [result.status for result in judged(*calls, probe=probe, **PLANTED).values()] == [status, Status.PASS]


def test_a_case_that_cannot_fit_names_the_limit(judged):
    huge, small = judged(planted("right", shape=(10**6, 10**6)), planted("right", number=1), **PLANTED).values()
    assert (huge.forward.skip_reason, small.status) == (SkipReason.RESOURCES, Status.PASS)
    assert "--max-memory" in huge.forward.message


def test_a_missing_device_stops_the_run(judged):
    with pytest.raises(DeviceError, match="Ascend device 99"):
        judged(call("Mint.exp.0", [tensor([2])], [tensor([2])]), device="npu:99")


def test_a_small_check_passes_a_large_one_that_holds_every_worker(tmp_path):
    mark, cancel = tmp_path / "mark", threading.Event()
    large = write_dump(tmp_path / "large", planted("waits_for", str(mark)), framework="pytorch")
    small = write_dump(tmp_path / "small", planted("right"), framework="pytorch")
    with WorkerPool(workers=1) as pool, ThreadPoolExecutor() as threads:
        settings = {"pool": pool, "references": KERNELS, "device": "cpu", "timeout": 600}
        held = threads.submit(check, large, tmp_path / "a", cancel=cancel, **settings)
        until((tmp_path / "mark.waiting").exists)
        assert check(small, tmp_path / "b", **settings).rows[0].result.status is Status.PASS
        cancel.set()
        assert isinstance(held.exception(timeout=60), Cancelled)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_process_and_resumes(tmp_path, pool, ending):
    mark, out = tmp_path / "mark", tmp_path / "out"
    calls = [planted("right", shape=(9, 9 + n), number=n) for n in range(5)]
    dump = write_dump(tmp_path / "dump", *calls, planted("waits_for", str(mark), shape=(2,)), framework="pytorch")
    options = ["--reference", KERNELS, "--device", "cpu", "--workers", "1", "--timeout", "600"]
    process = subprocess.Popen([sys.executable, "-m", "checker", "run", dump, "-o", out, *options])
    until((tmp_path / "mark.waiting").exists)
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(ending)
    process.wait(60)
    assert len(family) == 2
    until(lambda: gone(family))

    mark.touch()
    with (out / "journal.jsonl").open("a") as journal:
        journal.write('[5, {"forw')
    settings = {"resume": True, "pool": pool, "references": KERNELS, "device": "cpu", "timeout": 600.0}
    with pytest.raises(OutputError, match="seed"):
        check(dump, out, seed=1, **settings)
    progress = []
    check(dump, out, on_progress=lambda done, _: progress.append(done), **settings)
    assert progress[0] >= 4 and progress[-1] == 6
    (table,) = out.glob("*result*.csv")
    rows = list(csv.reader(table.read_text("utf-8-sig").splitlines()))[1:]
    assert [row[:2] for row in rows] == [[f"Planted.right.{n}", "pass"] for n in range(5)] + [
        ["Planted.waits_for.0", "pass"]
    ]


def test_check_works_from_an_unguarded_script_that_loads_no_framework(tmp_path):
    dump = write_dump(tmp_path, planted("right"), framework="pytorch")
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\nfrom checker import check\n"
        f"run = check({str(dump)!r}, {str(tmp_path / 'out')!r}, references={KERNELS!r}, device='cpu')\n"
        "print(run.rows[0].result.status.value, 'torch' in sys.modules, 'mindspore' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "pass False False\n"
