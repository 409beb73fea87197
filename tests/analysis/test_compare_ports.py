"""`compare` on one model that is written in several ways, with and without bugs."""

import json
from functools import cache

import numpy as np
import pytest
import torch

import checker
from checker.analysis.compare import compare
from checker.cli.main import main
from checker.errors import InputError, OptionError
from tests.analysis.ports import record_port
from tests.analysis.test_compare import chain, rows_of
from tests.dumps import call, tensor, write_dump

BOTH = ("statistics", "tensor")


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    @cache
    def record(words, task="statistics"):
        side, *words = words.split()
        framework = {"pt": "pytorch", "ms": "mindspore"}[side]
        return record_port(tmp_path_factory.mktemp("port"), framework, set(words), task=task)

    return record


@pytest.fixture
def run(dump, tmp_path):
    return lambda target, golden, task="statistics", **options: compare(
        dump(target, task), dump(golden, task), tmp_path / "out", **options
    )


@pytest.mark.parametrize(
    ("target", "golden", "tasks"),
    [
        ("ms step", "pt step", BOTH),
        ("pt sdpa step foreach", "ms step", BOTH[:1]),
        ("ms plainnorm plaingelu prescale addmask swapped", "pt step", BOTH),
        ("ms step sgd", "pt step sgd", BOTH[:1]),
        ("pt bfloat16 step", "ms step", BOTH[:1]),
        ("ms left addmask", "pt left", BOTH),
        ("ms left addmask", "pt left sdpa", BOTH),
    ],
)
def test_a_correct_port_is_clean(run, target, golden, tasks):
    for task in tasks:
        outcome = run(target, golden, task)
        assert not outcome.found, outcome.text()
        assert outcome.counts["compared"] > 90
        assert outcome.counts["fused"] >= 13  # each linear layer with its bias
        assert any("masked" in note or "masks" in note for note in outcome.notes) == ("left" in target)


@pytest.mark.parametrize(
    ("target", "golden", "task", "code", "words"),
    [
        ("ms scale", "pt sdpa step foreach", "statistics", "* scale", "argument scale is 0.408248"),
        ("ms axis", "pt step", "statistics", "softmax(", "dim is -2 in the target and -1"),
        ("ms tanh", "pt step", "statistics", "gelu(", "approximate is 'tanh' in the target and 'none'"),
        ("ms default", "pt step", "statistics", "self.first(x)", "eps is 1e-07 in the target and 1e-05"),
        ("ms plainnorm epsilon", "pt step", "statistics", "+ epsilon", "argument eps is 1e-05"),
        ("ms relu", "pt step", "statistics", "relu(", "golden dump has Functional.gelu.0.forward"),
        ("ms residual", "pt step", "statistics", "+ mixed", "the golden call takes another tensor"),
        ("ms detach", "pt step", "statistics", "self.key(", "none in the target"),
        ("ms bias", "pt step", "statistics", "self.up(", "the parameter layers.1.up.bias"),
        ("ms left nomask", "pt left sdpa", "statistics", "padding[", "The model's input 1 differs"),
        ("pt heads", "pt step", "tensor", "mixed.reshape", "is a transpose missing?"),
        ("ms left addmask tanh", "pt left sdpa", "tensor", "gelu(", "approximate is 'tanh'"),
        ("pt left addmask padloss", "pt left padloss", "tensor", "softmax(", "here they get gradients"),
    ],
)
def test_a_bug_is_named_at_its_line(run, target, golden, task, code, words):
    finding = run(target, golden, task).first
    assert words in finding.message
    assert code in finding.site.code


@pytest.mark.parametrize(
    ("target", "golden", "task", "words"),
    [
        ("ms step uncorrected", "pt step", "tensor", "moved 3.16 times as far"),
        ("ms step uncorrected", "pt step", "statistics", "moved 3.16 times as far"),
        ("pt step decay", "ms step", "tensor", "shrinks by 0.0001 of its values more"),
        ("pt step decay", "ms step", "statistics", "shrinks by 0.0001 of its values more"),
        ("pt step frozen", "ms step", "statistics", "layers.1.down.weight is updated in the golden dump and never"),
        ("ms step sgd", "pt step", "statistics", "moved in another way"),
    ],
)
def test_another_update_is_found_however_the_optimizers_are_split(run, tmp_path, target, golden, task, words):
    (finding,) = run(target, golden, task).findings
    assert finding.kind == "update"
    assert words in finding.message
    assert any(row["NPU Name"].endswith(".update") and row["Result"] == "error" for row in rows_of(tmp_path / "out")[1])
    assert not run(target, golden, task, exclude="optimizer").found


def test_updates_that_only_one_side_holds_are_said_to_be_left_out(run):
    assert "the target holds no call that writes a parameter" in run("ms tanh", "pt step").text()


def test_the_rotary_bug_in_msprobes_dumps_is_in_the_first_layer(corpus, tmp_path):
    folder = corpus / "third-party"
    golden = folder / "hf-llama-sdpa-msprobe"
    assert compare(folder / "mindone-llama-ropebug-msprobe", golden, tmp_path).first.call == "Functional.stack.0"
    for target in ("mindone-llama-msprobe", "mindone-llama-record"):
        assert not compare(folder / target, golden, tmp_path).found
    assert not compare(folder / "mindone-llama-msprobe", folder / "hf-llama-sdpa-record", tmp_path).found
    assert not compare(folder / "mindcv-convnext-msprobe", folder / "mindcv-convnext-record", tmp_path).found


def test_a_fused_calls_gradient_is_compared_with_its_twins(dump, tmp_path):
    name = "Functional.scaled_dot_product_attention.1.backward"
    content = json.loads(next(dump("pt sdpa step foreach", "statistics").rglob("dump.json")).read_text())
    content["data"][name]["leaf_gradients"][1]["Norm"] *= 1.01
    (tmp_path / "dump.json").write_text(json.dumps(content))
    finding = compare(tmp_path / "dump.json", dump("ms step", "statistics"), tmp_path / "out").first
    assert finding.name == name
    assert "output.1 does not: relative error 0.0099" in finding.message


def first(tmp_path, target, golden, **options):
    dumps = (write_dump(tmp_path / name, *calls) for name, calls in (("target", target), ("golden", golden)))
    return compare(*dumps, tmp_path / "out", **options).first


def test_tensors_are_compared_across_a_reshape(tmp_path):
    x = np.arange(24, dtype="float32").reshape(2, 3, 4)
    shuffled = x.reshape(6, 4)[[0, 2, 1, 3, 4, 5]]
    golden = [call("Mint.abs.0", [x], [x])]
    assert first(tmp_path, [call("Mint.abs.0", [x.reshape(6, 4)], [x.reshape(6, 4)])], golden) is None
    assert first(tmp_path, [call("Mint.abs.0", [x.swapaxes(0, 1)], [x.swapaxes(0, 1)])], golden) is None
    assert first(tmp_path, [call("Mint.abs.0", [shuffled], [shuffled])], golden).kind == "inputs"


def test_arguments_of_one_shape_are_paired_by_their_values(tmp_path):
    x, gain, shift, mean = tensor([2, 4]), tensor([4], 0.5, 1.5), tensor([4], -0.2, 0.3), tensor([4], 3.0, 4.0)
    target = call(
        "Primitive.norm.BatchNorm.0", [x, gain, shift, mean], [tensor([2, 4], high=9.0)], {"is_training": False}
    )
    golden = call("Functional.batch_norm.0", [x, mean, gain, shift], [x], {"training": True})
    assert "Its inputs agree" in (message := first(tmp_path, [target], [golden]).message)
    assert "training is False in the target" in message


def test_a_mask_may_be_broadcast_early(tmp_path):
    def side(*shape):
        mask = tensor(shape, 0, 1, "Int64")
        return [call("Tensor.to.0", [mask], [mask | {"dtype": "Float32"}]), *chain(["abs"], [1, 2])]

    assert first(tmp_path, side(2, 1, 1, 8), side(2, 1, 8, 8)) is None


@pytest.mark.parametrize("unknown", [[tensor([4], None, None)], [tensor([4]), tensor([4], None, None)]])
def test_inputs_that_were_not_compared_are_not_said_to_agree(tmp_path, unknown):
    finding = first(tmp_path, *([call("Mint.cat.0", [unknown], [tensor([4], high=high)])] for high in (2.0, 3.0)))
    assert "could not be compared" in finding.message or "None of its inputs" in finding.message
    assert "inputs agree" not in finding.message + str(rows_of(tmp_path / "out")[1])


def test_an_excluded_difference_gives_way_to_the_next(tmp_path):
    golden = chain(["abs", "exp"], [1, 2, 3]) + chain(["sin", "cos"], [5, 6, 7])
    target = chain(["abs", "exp"], [1, 2.5, 4]) + chain(["sin", "cos"], [5, 6, 8])
    assert first(tmp_path, target, golden).call == "Mint.abs.0"
    for glob in ("abs", "Mint.abs.*", "Mint.abs.0.forward"):
        assert first(tmp_path, target, golden, exclude=glob).call == "Mint.cos.1"


def test_exclusions_take_in_modules_and_say_what_they_hide(run):
    assert run("ms bias", "pt step", exclude=["layers.0"]).found
    outcome = run("ms bias", "pt step", exclude=["layers.*.up", "nothing"])
    assert outcome.verdict == "No difference starts outside the excluded calls"
    assert "may hide another" in outcome.text()
    assert outcome.notes[-1] == "No name in the dumps matches nothing."


@pytest.mark.parametrize(
    ("target", "golden"), [("ms left nomask", "pt left sdpa"), ("ms detach", "pt step"), ("ms residual", "pt step")]
)
def test_excluding_the_named_call_leaves_none_of_its_consequences(run, target, golden):
    outcome = run(target, golden, exclude=run(target, golden).first.call)
    assert [finding.name for finding in outcome.findings if finding.kind == "inputs"] == []


def test_the_module_level(run, tmp_path):
    finding = run("ms scale", "pt step", level="L0").first
    assert finding.call == "Cell.layers.0.Block.0"
    assert "in this module's own code" in finding.message
    with pytest.raises(InputError, match="holds no modules"):
        first(tmp_path, chain(["abs"], [1, 2]), chain(["abs"], [1, 2]), level="L0")
    with pytest.raises(OptionError, match="level must be"):
        run("ms scale", "pt step", level="L2")


def test_a_mapping_lines_up_other_names(tmp_path, capsys):
    def side(name, path, api, last):
        x, y = tensor([4]), tensor([4], high=last)
        records = call(f"Cell.{path}.Block.0", [x], [y]), call(f"Mint.{api}.0", [y], [y])
        return str(write_dump(tmp_path / name, *records))

    command = ["compare", side("target", "net.attn", "mine", 3.0), side("golden", "net.mixer", "abs", 2.0)]
    command += ["-o", str(tmp_path / "out")]
    (tmp_path / "names.yaml").write_text("attn: mixer\n")
    assert main(command) == 2
    assert main([*command, "--mapping", str(tmp_path / "names.yaml"), "--map", "Mint.mine=Mint.abs"]) == 1
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["first"]["facts"]["against"], summary["compared"]) == ("Cell.net.mixer.Block.forward.0", 2)
    (tmp_path / "names.yaml").write_text("- attn\n")
    for wrong in (["--map", "attn"], ["--map", "a..b=c"], ["--mapping", str(tmp_path / "names.yaml")]):
        assert main([*command, *wrong]) == 2
    assert "a mapping is TARGET_NAME=GOLDEN_NAME" in capsys.readouterr().err


def test_a_parameter_is_followed_through_a_cast_and_a_noisy_gradient_is_excused(tmp_path):
    for side in (0, 1):
        torch.manual_seed(0)
        model = torch.nn.Linear(6, 6)
        model.gain = torch.nn.Parameter(torch.zeros(6))
        optimizer, x = torch.optim.Adam(model.parameters(), 0.1), torch.randn(64, 6)
        with checker.record(tmp_path / str(side), model, task="tensor"):
            # The mean cancels the bias, whose gradient is then rounding noise that depends on the order of rows.
            y = model(x)
            centred = y - (y.flip(0) if side else y).mean(0)
            (centred * (1 + (model.gain.float() if side else model.gain))).pow(3).sum().backward()
            optimizer.step()
    outcome = compare(tmp_path / "1", tmp_path / "0", tmp_path / "out", exclude="mean")
    assert not outcome.found, outcome.text()
    assert outcome.counts["updates"] == 2
