import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checker import check
from checker.repro.source import argument_list, literal
from tests.dumps import call, tensor, write_dump

ROOT = Path(__file__).parents[2]
FAULTS = {
    "tail": "elements are wrong",
    "rare": "of 8 elements are wrong",
    "large": "elements are wrong",
    "attention": "the worst, at [299,",  # its reference goes through NumPy, so the script holds a sample
    "gradient": "WRONG: the gradient of x0",
    "layout": "elements are wrong",
    "special": "expected nan",
    "order": "WRONG: output 1",
    "overwrite": "an input after the call",
    "narrow": "is torch.float16",
    "noise": "wrong distribution",
    "error": "RuntimeError",
    "crash": "Segmentation fault",
    "hang": "Timeout",
}


def scripts_of(run):
    return {row.name: run.folder / row.result.repro for row in run.rows if row.result.status.is_finding}


def outcomes(scripts, framework):
    """Each script's exit status and output, as the kernels are and with those of `faulty` put right."""
    command = [sys.executable, "-m", "tests.reports.run_scripts", framework, *scripts.values()]
    printed = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True, timeout=300).stdout)
    return {name: printed[str(script)] for name, script in scripts.items()}


@pytest.fixture(scope="module")
def faulty(tmp_path_factory, pool):
    folder = tmp_path_factory.mktemp("faulty")
    x, sums, indices = (
        tensor(*spec)
        for spec in [
            ((300, 200), -2, 2, "torch.float32"),
            ((300,), 0, 1, "torch.float32"),
            ((300, 200), 0, 199, "torch.int64"),
        ]
    )
    outputs = {"large": [sums], "order": [x, indices]}
    calls = [
        call(f"Custom.{name}.0", [x], outputs.get(name, [x]), grads=[x] if name == "gradient" else None)
        for name in FAULTS
    ]
    twin = call("Custom.tail.1", [tensor((70, 40), dtype="torch.float32")], [tensor((70, 40), dtype="torch.float32")])
    dump = write_dump(folder, *calls, twin, framework="pytorch")
    references = str(ROOT / "tests/reports/faulty.py")
    scripts = scripts_of(
        check(dump, folder / "out", pool=pool, device="cpu", references=references, probe="values", timeout=2)
    )
    return scripts, outcomes(scripts, "torch")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_script_fails_until_the_kernel_is_right(faulty, fault):
    (status, output), (fixed_status, fixed_output) = faulty[1][f"Custom.{fault}.0"]
    assert status != 0 and FAULTS[fault] in output, output
    assert fixed_status == 0, fixed_output


def test_scripts_are_few_small_and_hold_no_paths(faulty):
    scripts, _ = faulty
    assert scripts["Custom.tail.0"] == scripts["Custom.tail.1"]
    assert "then shrunk" in scripts["Custom.tail.0"].read_text()
    for name, script in scripts.items():
        # That of attention holds a sample of its expected values; the dumped input alone is 240,000 bytes.
        assert script.stat().st_size < (40_000 if name == "Custom.attention.0" else 16_000)
        assert str(ROOT) not in script.read_text()


def test_mindspore_scripts_show_real_defects(tmp_path, pool):
    x, half = tensor((6, 32)), tensor((6, 16))
    dump = write_dump(
        tmp_path,
        call("Mint.split.0", [x, 16, 1], [half, half], grads=[half, half], gradients=[x]),
        call("Mint.minimum.0", [x, x], [x]),
        call("Functional.selu.0", [x], [x], grads=[x], gradients=[x]),
    )
    results = outcomes(scripts_of(check(dump, tmp_path / "out", pool=pool, device="cpu", probe="values")), "mindspore")
    assert len(results) == 3
    for (status, output), _ in results.values():
        assert status == 1 and "WRONG" in output, output


def test_real_values_reach_a_script_only_with_save_error_data(tmp_path, pool):
    x = np.array([-1, 0.123456, 1, 0.5], np.float32)
    dump = write_dump(tmp_path, *(call(f"Mint.exp.{n}", [x], [np.exp(x) * 2]) for n in range(2)))
    private = scripts_of(check(dump, tmp_path / "private", pool=pool))
    assert "0.123456" not in private["Mint.exp.0"].read_text()
    assert not (tmp_path / "private" / "error_data").exists()

    saved = scripts_of(check(dump, tmp_path / "saved", pool=pool, save_error_data=True))
    (status, output), _ = outcomes(saved, "mindspore")["Mint.exp.0"]
    assert status == 1 and "4 of 4 elements are wrong" in output, output
    data = tmp_path / "saved" / "error_data"
    np.testing.assert_array_equal(np.load(data / "Mint.exp.1.forward.input.0.npy"), x)
    np.testing.assert_array_equal(np.load(data / "Mint.exp.1.forward.output.device.0.npy"), np.exp(x) * 2)


leaves = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters()) | st.slices(9)
)


@given(
    st.dictionaries(
        st.text(st.characters()), st.recursive(leaves, lambda item: st.lists(item).map(tuple), max_leaves=5)
    )
)
def test_any_argument_comes_back_as_itself(kwargs):
    source = f"dict({', '.join(argument_list((), kwargs, lambda value: literal(value, str)))})"
    assert eval(source, {"inf": math.inf, "torch": torch}) == kwargs
