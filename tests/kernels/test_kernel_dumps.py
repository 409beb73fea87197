"""MindSpore's dumps of a graph's kernels, from the files to each command's answer."""

import csv
import math
import random
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import checker
from checker.analysis.compare import compare
from checker.analysis.graph import draw_graph
from checker.analysis.overflow import find_overflow
from checker.dump.files import tensor_path
from checker.dump.kernel_files import kernel_array
from checker.dump.kernels.launches import read_launches
from checker.dump.model import tensor_specs
from checker.dump.sources import open_dumps
from checker.errors import InputError
from checker.records import Status
from tests.service.servers import serving

STEP = "rank_0/Net/0/{}"
GRAPH = "rank_0/graphs/ms_output_trace_code_graph_0.ir"


def read(folder):
    with open_dumps(folder) as dumps:
        return dumps


def first(dump, primitive):
    return next(call for call in dump.calls if call.api == f"Primitive.{primitive}")


def change(dump, spec, how):
    path = tensor_path(dump.path.parent, spec)
    np.save(path, np.asarray(how(np.array(kernel_array(path, spec)))).astype(spec.dtype))


def not_passed(run):
    return {row.name: row.result.forward for row in run.rows if row.result.status is not Status.PASS}


def as_statistics(folder):
    """What Ascend writes with `saved_data: statistic`: names with slashes, six digits, and a comma at each end."""
    for step in folder.glob(STEP.format("*")):
        lines = ["Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape,Max Value,Min Value,"]
        lines[0] += "L2Norm Value"
        known = {spec.data_name: spec for spec in tensor_specs([(c.args, c.outputs) for c in read(step)[0].calls])}
        for launch in read_launches(step):
            name = launch.name.replace("Default_", "Default/")
            for side, tensors in (("input", launch.inputs), ("output", launch.outputs)):
                for slot, dumped in tensors.items():
                    x = kernel_array(step / dumped.file, known.get(f"Net/0/{step.name}/{dumped.file}"))
                    numbers = (x.astype(float).max(), x.astype(float).min(), np.linalg.norm(x.astype(float).ravel()))
                    head = f"{launch.primitive},{name},0,0,{launch.time},{side},{slot},{x.nbytes},{x.dtype}"
                    lines.append(f'{head},"({",".join(map(str, x.shape))})",' + "".join(f"{n:g}," for n in numbers))
        shutil.rmtree(step)
        step.mkdir()
        (step / "statistic.csv").write_text("\n".join(lines) + "\n")
    return folder


def test_every_kernel_is_a_call_with_its_attributes_and_its_source(original):
    dumps = read(original)
    assert [(dump.label, dump.step, dump.rank) for dump in dumps] == [("step0/rank0/", 0, 0), ("step1/rank0/", 1, 0)]
    planned = (original / "rank_0/execution_order/ms_execution_order_graph_0.csv").read_text().split()[1:]
    assert Counter(call.api for call in dumps[0].calls) == Counter(
        "Primitive." + re.search(r"(\w+)-op\d+$", name)[1] for name in planned
    )
    assert [call.name for call in dumps[0].calls] == [call.name for call in dumps[1].calls]
    assert (original / STEP.format(0) / "mapping.csv").exists()

    convolution, norm = first(dumps[0], "Conv2D"), first(dumps[0], "LayerNorm")
    assert (convolution.kwargs["stride"], convolution.kwargs["pad_mode"]) == ((1, 1, 2, 2), "same")
    assert norm.kwargs == {"begin_norm_axis": -1, "begin_params_axis": -1, "epsilon": float(np.float32(1e-3))}
    assert first(dumps[0], "ReLU6").outputs[0].dtype == "float32"
    site = dumps[0].sites[first(dumps[0], "LayerNormGrad").name]
    assert (site.file.endswith("train.py"), site.function) == (True, "construct")
    assert "self.layer_norm(x)" in site.code and site.module.endswith("_backbone.layer_norm")


def test_right_kernels_pass_as_recorded_and_replayed(original, tmp_path, pool):
    assert not_passed(checker.check(original, tmp_path / "recorded", pool=pool)) == {}
    replayed = checker.check(original, tmp_path / "replayed", pool=pool, replay=True, include=["step1/*"])
    assert [name for name in not_passed(replayed) if name.startswith("step1")] == []


def test_one_wrong_element_in_any_kernels_result_is_found(dump, tmp_path, pool):
    def spoilt(x):
        at = np.abs(x).argmax()
        x.flat[at] = x.flat[at] * 1.05 + 0.01 if x.dtype.kind == "f" else x.flat[at] + 1
        return x

    step = read(dump)[1]
    for call in step.calls:
        change(step, call.outputs[0], spoilt)
    rows = [row for row in checker.check(dump, tmp_path / "out", pool=pool).rows if row.name.startswith("step1")]
    assert len(rows) > 60 and [row.name for row in rows if not row.result.status.is_finding] == []
    assert next(row for row in rows if row.api == "Primitive.MaxPoolGrad").site.code.startswith("x = self.pool(")


def test_an_optimizer_is_judged_from_the_values_that_earlier_kernels_saw(dump, tmp_path, pool):
    """Its own inputs are dumped after the update, and its outputs are never written."""
    steps = read(dump)
    early, late = (first(step, "Adam") for step in steps)
    assert early.args[1:3] == (None, None) and late.args[1].data_name == early.outputs[1].data_name

    change(steps[1], late.outputs[2], lambda v: v * 1.01)
    run = checker.check(dump, tmp_path / "moment", pool=pool, include=["Adam"])
    assert [row.name for row in run.rows if row.result.status.is_finding] == [f"step1/rank0/{late.name}"]

    before = kernel_array(tensor_path(steps[0].path.parent, early.args[0]), early.args[0])
    change(steps[0], early.outputs[0], lambda after: (after + before) / 2)
    run = checker.check(dump / STEP.format(0), tmp_path / "variable", pool=pool, include=["Adam"])
    (found,) = (row for row in run.rows if row.result.status.is_finding)
    assert found.name == early.name and "0.5 times" in found.result.forward.message + str(found.result)


def test_a_step_that_does_not_follow_the_last_starts_afresh(dump, tmp_path, pool):
    (dump / STEP.format(1)).rename(dump / STEP.format(5))
    skipped = not_passed(checker.check(dump, tmp_path / "out", pool=pool, include=["step5/*"]))
    (reason,) = (verdict.message for name, verdict in skipped.items() if name.startswith("step5"))
    assert "only as it was after" in reason  # the step counter


def test_a_kernel_without_files_counts_against_coverage(dump, tmp_path, pool):
    for path in (dump / STEP.format(0)).glob("GeLUGrad.*"):
        path.unlink()
    ((name, verdict),) = not_passed(checker.check(dump / STEP.format(0), tmp_path / "out", pool=pool)).items()
    assert "GeLUGrad" in name and verdict.status is Status.SKIP and "cut short" in verdict.message


def test_without_the_graph_no_right_kernel_is_blamed(dump, tmp_path, pool):
    shutil.copytree(dump / STEP.format(1), tmp_path / "alone")
    run = checker.check(tmp_path / "alone", tmp_path / "out", pool=pool)
    assert {verdict.status for verdict in not_passed(run).values()} == {Status.SKIP}
    assert "Primitive.MatMul" in {row.api for row in run.rows if row.result.status is Status.PASS}


def test_files_that_keep_the_graphs_own_numbers_are_paired_by_their_values(dump):
    """As older versions write them. The text numbers two Transposes against their order."""
    expected = [(call.api, call.args[1:]) for call in read(dump)[0].calls if call.api == "Primitive.Transpose"]
    names = iter(launch.name for launch in read_launches(dump / STEP.format(0)))
    stem = next(name for name in names if name.endswith("Transpose-op1")).removesuffix("1")
    counts = Counter()

    def renumbered(found):
        counts[found[1]] += 1
        number = counts[found[1]] - 1
        is_swapped = re.sub("[/.]", "_", found[1]) == stem and number < 2
        return f"scope: ({found[1]}{1 - number if is_swapped else number})"

    (dump / GRAPH).write_text(re.sub(r"scope: \((.*-op)\d+\)", renumbered, (dump / GRAPH).read_text()))
    assert [(c.api, c.args[1:]) for c in read(dump)[0].calls if c.api == "Primitive.Transpose"] == expected
    for path in list((dump / STEP.format(0)).glob(f"*.{stem}[01].*")):
        path.rename(path.with_name(re.sub(r"-op([01])\.", lambda found: f"-op{1 - int(found[1])}.", path.name)))
    calls = [call for call in read(dump)[0].calls if call.api == "Primitive.Transpose"]
    assert [(call.api, call.args[1:]) for call in calls] == expected
    assert re.search(r"Transpose-op1\.", calls[0].args[0].data_name)


def test_ascends_files(tmp_path, pool):
    """Lower-case dtypes, bfloat16 saved as float32, and the device's own format unless `trans_flag` is set."""
    folder = tmp_path / "rank_3/Net/0/7"
    folder.mkdir(parents=True)
    x, times = np.array([[1.5, -2.0], [0.25, 3.0]], "f4"), iter(range(1733905446819790, 1733905446820000))
    for number, (layout, result) in enumerate([("DefaultFormat", x * x), ("ND", x), ("FRACTAL_NZ", x)]):
        for slot, values in (("input.0", x), ("input.1", x), ("output.0", result)):
            np.save(folder / f"Mul.Default_Mul-op{number}.0.2.{next(times)}.{slot}.{layout}.bfloat16.npy", values)
    rows = checker.check(tmp_path / "rank_3", tmp_path / "out", pool=pool).rows
    assert [row.result.status for row in rows] == [Status.PASS, Status.ERROR, Status.SKIP]
    assert "trans_flag" in rows[2].result.forward.message
    assert [(dump.rank, dump.step, dump.calls[0].args[0].dtype) for dump in read(folder)] == [(3, 7, "bfloat16")]


@pytest.mark.parametrize("form", [lambda folder: folder, as_statistics], ids=["files", "statistics"])
def test_overflow_and_compare_name_the_kernel(form, dump, original, tmp_path):
    golden = form(shutil.copytree(original, tmp_path / "golden", copy_function=shutil.copyfile))
    step = read(dump)[1]
    culprit = first(step, "GeLUGrad")
    change(step, culprit.outputs[0], lambda x: np.where(x == x.max(), np.inf, x))
    form(dump)
    assert not find_overflow(golden, tmp_path / "sound").found and not compare(golden, golden, tmp_path / "same").found
    for conclusion in (find_overflow(dump, tmp_path / "overflow"), compare(dump, golden, tmp_path / "compare")):
        assert conclusion.findings[0].name == f"step1/rank0/{culprit.name}.forward"
        assert "ops.gelu" in conclusion.findings[0].site.code
    assert draw_graph(dump / STEP.format(1), tmp_path / "graph").folder.is_dir()


def test_statistics_are_replayed(dump, tmp_path, pool):
    table = as_statistics(dump) / STEP.format(1) / "statistic.csv"
    run = checker.check(table, tmp_path / "out", pool=pool)
    assert len(run.rows) > 60 and all(row.result.replayed for row in run.rows)
    assert not_passed(run) == {}


def test_counts_tell_of_what_the_extremes_leave_out(tmp_path):
    head = ["Op Type", "Op Name", "Task ID", "Stream ID", "Timestamp", "Input/Output", "Slot", "Data Type", "Shape"]
    rows = [[*head, "Max Value", "Min Value", "NaN Count", "Positive Inf Count"]]
    for slot, numbers in enumerate([(2, 1, 0, 3), (2, 1, 1, 0), ("-nan", "-nan", 0, 0), ("inf", 1, 0, 0)]):
        rows.append(["Split", "Default/Split-op0", 0, 0, 5, "output", slot, "BF16", "(2,3)", *numbers])
    with (tmp_path / "statistic.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    outputs = read(tmp_path)[0].calls[0].outputs
    assert (outputs[0].dtype, outputs[0].shape, outputs[0].finite_range) == ("bfloat16", (2, 3), (1, 2))
    assert [repr(spec.max) for spec in outputs] == [repr(x) for x in (math.inf, math.nan, math.nan, math.inf)]


def test_an_archive_is_a_job_for_the_service(original, tmp_path):
    archive = shutil.make_archive(tmp_path / "dump", "gztar", original)
    with serving(tmp_path / "data", "--device", "cpu") as server:
        rows = server.rows(server.send_dump(Path(archive)))
        assert [row[:2] for row in rows] == [[d.label + call.name, "pass"] for d in read(original) for call in d.calls]
        search = server.ended(server.send_dump(Path(archive), kind="overflow"))
        assert search["result"]["verdict"] == f"No overflow in {len(rows)} records"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda dump: (dump / STEP.format(0) / "mapping.csv").unlink(), "not listed in mapping.csv"),
        (lambda dump: (dump / "rank_1/graphs").mkdir(parents=True), "rank_1 has no kernel's tensors"),
        (lambda dump: (dump / "statistic.csv").write_text("Op Type,Shape\nAdd,()\n"), "has no column"),
        (lambda dump: (dump / "statistic.csv").write_text(""), "lists no kernel"),
    ],
)
def test_a_dump_that_lacks_a_part_is_refused(damage, message, dump):
    damage(dump)
    with pytest.raises(InputError, match=message):
        read(dump)


def test_a_damaged_graph_is_read_as_far_as_it_goes(dump):
    text, chance = (dump / GRAPH).read_text(), random.Random(0)
    text = re.sub(r"      # In file.*\n", "", text)
    pieces = ["(", ")", "<", ",", "\n", '"', "*99999", "-1", "9" * 30, "None", "(" * 500, "\0", "%0", "Tensor[Huge]"]
    for _ in range(15):
        damaged = list(text)
        for _ in range(150):
            damaged[chance.randrange(len(damaged))] = chance.choice(pieces)
        (dump / GRAPH).write_text("".join(damaged))
        assert len(read(dump / STEP.format(0))[0].calls) > 40


def test_large_files_and_the_collectives_of_several_ranks(tmp_path, pool):
    sent = np.random.default_rng(0).normal(size=(2, 512, 600)).astype("f4")
    node = """subgraph @kernel_graph0() {
  %0(x) = AllReduce(%para1_x) primitive_attrs: {group: "hccl_world_group", op: "sum", fusion: I64(0)}
      : (<Tensor[Float32], (600, 512)>) -> (<Tensor[Float32], (600, 512)>)
      # Fullname with scope: (Default/AllReduce-op0)
}
"""
    for rank, received in enumerate([sent.sum(0), sent[1]]):
        (folder := tmp_path / f"dump/rank_{rank}/Net/0/0").mkdir(parents=True)
        (graphs := folder.parents[2] / "graphs").mkdir()
        (graphs / "ms_output_trace_code_graph_0.ir").write_text(node)
        for side, values in (("input", sent[rank]), ("output", received)):
            np.save(folder / f"AllReduce.Default_AllReduce-op0.0.0.5.{side}.0.DefaultFormat.float32.npy", values)
    rows = checker.check(tmp_path / "dump", tmp_path / "out", pool=pool).rows
    assert rows[0].result.status is Status.PASS and rows[1].result.status.is_finding


def test_a_link_out_of_the_dump_is_not_followed(dump, tmp_path, pool):
    step = read(dump)[0]
    path = tensor_path(step.path.parent, first(step, "GeLU").outputs[0])
    path.symlink_to(path.rename(tmp_path / "outside.npy"))
    (verdict,) = not_passed(checker.check(dump / STEP.format(0), tmp_path / "out", pool=pool)).values()
    assert verdict.status is Status.SKIP and "outside the dump's folder" in verdict.message
