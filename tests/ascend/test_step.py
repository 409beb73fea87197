"""A Llama step on the rig, from its record to the results, through each interface."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from checker.analysis.snapshots import read_snapshot
from checker.dump.model import tensor_specs
from checker.dump.sources import open_dumps
from checker.records import Status
from tests.monitor.helpers import table
from tests.service.servers import csv_rows, serving

APICHECK = ("-m", "checker")
PLANTED = ("Silu:wrong", "SwiGluGrad:fault", "Sin:hang")
# The API that each of them strikes, and what its row then says.
STRUCK = {
    "pytorch": ("Functional.silu", "NPU.npu_swiglu", "Torch.sin"),
    "mindspore": ("MintFunctional.silu", "Functional.swiglu", "Mint.sin"),
}
SYMPTOMS = ("elements are wrong", "EZ9999: The error from device", "the device hung")
TIMEOUT = 4  # seconds; the longest call takes hundredths


@dataclass
class Trained:
    framework: str
    folder: Path  # which tests/ascend/train.py has filled


@pytest.fixture(scope="module", params=["pytorch", "mindspore"])
def trained(request, built_rig):
    built_rig.reset()
    folder = built_rig.new_folder()
    losses = list(map(float, built_rig.python("-m", "tests.ascend.train", request.param, folder).split()))
    assert len(losses) == 4 and losses == sorted(losses, reverse=True) and losses[-1] > 0
    assert built_rig.launched(idle=True) == []
    return Trained(request.param, folder)


def assert_exactly_the_planted_faults(rows, framework):
    """`rows` are those of the results CSV."""
    flagged = {name.rpartition(".")[0]: rest for name, *rest in rows if {*rest[:2]} - {"pass", ""}}
    assert flagged.keys() == set(STRUCK[framework])
    for api, symptom in zip(STRUCK[framework], SYMPTOMS, strict=True):
        assert "error" in flagged[api][:2] and symptom in flagged[api][2]


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_right_kernels_give_no_finding_on_two_devices(rig, trained, task):
    rows = rig.check(trained.folder / task, device="npu:0,1", replay=task == "statistics").rows
    verdicts = [verdict for row in rows for verdict in row.result.verdicts.values()]
    assert len(verdicts) > 75
    assert [verdict.message for verdict in verdicts if verdict.status is not Status.PASS] == []
    assert rig.launched(idle=True) == []
    assert task == "tensor" or min(len(rig.launched(device)) for device in (0, 1)) > 10


def test_the_record_says_where_its_tensors_lay(trained):
    with open_dumps(trained.folder / "statistics") as (dump,):
        products = [call for call in dump.calls if call.api.endswith("linear")]
        assert {spec.device for call in products for spec in tensor_specs(call.outputs)} == {"npu:0"}


def test_the_command_line_finds_planted_faults_and_its_scripts_show_them(rig, trained, tmp_path):
    rig.plant(*PLANTED)
    options = ("--device", "npu", "--timeout", TIMEOUT, "-o", tmp_path)
    printed = rig.python(*APICHECK, "run", trained.folder / "statistics", *options, status=1)
    assert "on npu (Ascend910B3" in printed and "cann 9.1.0" in printed
    (results,) = tmp_path.glob("accuracy_checking_result_*.csv")
    assert_exactly_the_planted_faults(csv_rows(results.read_bytes()), trained.framework)

    wrong, faulting, hanging = (tmp_path / "repro" / f"{api}.0.py" for api in STRUCK[trained.framework])
    assert "WRONG: output 0" in rig.python(wrong, status=1)
    assert "aivec error exception" in rig.python(faulting, status=1, with_errors=True)
    assert "Timeout" in rig.python(hanging, status=1, with_errors=True)
    rig.plant()
    assert "The result is right." in rig.python(wrong)


@pytest.fixture(scope="module")
def server(built_rig):
    home = built_rig.new_folder()
    with serving(home, "--device", "npu", "--dump-root", home.parent, **built_rig.environment) as server:
        yield server


def test_the_service_passes_right_kernels_and_finds_planted_faults(rig, trained, server):
    dump = next(trained.folder.glob("statistics/*/*/dump.json"))
    job = server.send_dump(dump)
    assert {status for row in server.rows(job) for status in row[1:3]} == {"pass", ""}

    rig.plant(*PLANTED)
    job = server.send_dump(dump, timeout=TIMEOUT)
    assert_exactly_the_planted_faults(server.rows(job), trained.framework)
    script = server.get(f"/jobs/{job}/repro/{STRUCK[trained.framework][0]}.0.py")
    assert "npu (Ascend910B3)" in script.text


def test_the_monitor_follows_the_weights_and_names_the_first_bad_layer(trained):
    folder = trained.folder / "monitor" / "rank0"
    before, after = table(folder, "param_origin"), table(folder, "param_updated")
    for name in ("head.weight", "norms.0.weight"):
        assert before[name, 1, None]["norm"] == after[name, 0, None]["norm"] != before[name, 0, None]["norm"]
    assert float(table(folder, "exp_avg_sq")["head.weight", 0, None]["min"]) >= 0
    with (folder / "alerts.csv").open(encoding="utf-8-sig") as file:
        first = next(csv.DictReader(file))
    assert (first["step"], first["name"]) == ("1", "norms.2.input")


def test_a_snapshot_has_the_devices_set_up(trained):
    snapshot = read_snapshot(trained.folder / "snapshot.json").ranks[0]
    assert snapshot.environment["HCCL_DETERMINISTIC"] == "true"
    assert snapshot.weights["head.weight"].dtype == "bfloat16"


def test_overflow_blames_the_kernel_that_overflows_again(rig, trained, tmp_path):
    rig.plant("Silu:infinite")
    options = ("--replay", "--device", "npu", "-o", tmp_path)
    rig.python(*APICHECK, "overflow", trained.folder / "overflowing", *options, status=1)
    first = json.loads((tmp_path / "summary.json").read_text())["first"]
    assert (first["call"], first["fault"]) == (f"{STRUCK[trained.framework][0]}.0", "kernel")
