"""A kernel dump that MindSpore's Ascend plugin wrote on the rig, with its files and its statistic.csv."""

import json
import shutil

import pytest

import checker
from checker.analysis.overflow import find_overflow
from checker.dump.sources import open_dumps
from checker.records import Status

IDLE = "Primitive.AddN"  # the rig leaves its output as it lay in memory


@pytest.fixture(scope="module")
def written(built_rig):
    built_rig.reset()
    (folder := built_rig.new_folder()).mkdir()
    common = {"dump_mode": 0, "path": str(folder / "dump"), "net_name": "Net", "iteration": "all", "saved_data": "full"}
    common |= {"input_output": 0, "kernels": [], "support_device": [0]}
    settings = {"common_dump_settings": common, "e2e_dump_settings": {"enable": True, "trans_flag": True}}
    (folder / "settings.json").write_text(json.dumps(settings))
    built_rig.plant("SwiGluGrad:wrong")
    built_rig.python("-m", "tests.kernels.train_on_ascend", MINDSPORE_DUMP_CONFIG=str(folder / "settings.json"))
    return folder / "dump"


def test_every_kernel_of_the_second_step_is_judged_and_the_planted_fault_found(written, tmp_path, pool):
    rows = checker.check(written, tmp_path, pool=pool).rows
    second = [row for row in rows if row.name.startswith("step1/")]
    assert len(second) > 90 and all(row.result.status is not Status.SKIP for row in second)
    assert {"Primitive.FlashAttentionScoreGrad", "Primitive.AdamW"} <= {row.api for row in second}
    findings = [row for row in rows if row.api != IDLE and row.result.status.is_finding]
    assert {row.api for row in findings} == {"Primitive.SwigluGrad"} and "ops.swiglu" in findings[0].site.code


def test_the_table_of_statistics_gives_the_same_calls(written, tmp_path):
    shutil.copytree(written, tmp_path / "table", ignore=shutil.ignore_patterns("*.npy"))
    with open_dumps(written) as of_files, open_dumps(tmp_path / "table") as of_table:
        assert [(call.name, call.problem) for call in of_table[1].calls] == [(c.name, None) for c in of_files[1].calls]
        attention = next(call for call in of_table[1].calls if call.api == "Primitive.FlashAttentionScore")
        assert (attention.kwargs["input_layout"], attention.kwargs["pre_tokens"]) == ("BSND", 2**31 - 1)
        rotary = next(call for call in of_table[1].calls if call.api == "Primitive.RotaryPositionEmbeddingGrad")
        assert [output.max is None for output in rotary.outputs] == [False, True, True]  # never written
    for number, folder in enumerate((written, tmp_path / "table")):
        first = find_overflow(folder, tmp_path / f"overflow{number}").findings[:1]
        assert all(finding.call.startswith(IDLE) for finding in first)
