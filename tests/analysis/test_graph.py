import json
import math
import subprocess
import sys
from importlib.util import find_spec
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checker.analysis.dataflow import Provenance, trace
from checker.analysis.graph import draw_graph
from checker.analysis.graph.folding import repeats
from checker.cli.main import main
from checker.dump.reader import read_dump
from checker.dump.sources import open_dumps
from checker.errors import OptionError
from tests.analysis.decoders import PREFIX, decoder, faulty, record_step
from tests.dumps import call, tensor, write_dump


def words_of(folder):
    return [node.text.strip() for node in ElementTree.parse(folder / "graph.svg").iterfind(".//{*}text")]


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.mark.parametrize(("framework", "layers"), [("pytorch", 24), ("mindspore", 8)])
def test_a_deep_model_shows_its_first_layer_and_the_one_that_overflowed(tmp_path, framework, layers):
    fault = faulty(framework, "silu", 5, lambda y, _: y * math.inf)
    drawing = draw_graph(record_step(tmp_path / "dump", framework, fault, layers=layers), tmp_path)
    words, summary = words_of(tmp_path), summary_of(tmp_path)
    assert drawing.verdict == f"First overflow: {PREFIX[framework]}.silu.5"
    assert summary["drawn"] < 110 < 29 * layers < summary["functions"]
    assert {"layers.0", "layers.5.up", "layers.1 to layers.4", f"layers.6 to layers.{layers - 1}"} <= set(words)
    assert "float32[48, 32], cpu, needs gradient" in words
    assert {edge.provenance for edge in drawing.graph.edges} == {Provenance.RECORDED}
    assert not any("inferred" in word for word in words)


def test_edges_inferred_from_statistics_are_the_recorded_ones(tmp_path):
    path = next(record_step(tmp_path, "mindspore", layers=2).rglob("dump.json"))

    def makers():
        links = trace(read_dump(path).calls)
        return [link and link.source.spec.shape for each in links.values() for link in each], links

    shapes, recorded = makers()
    path.write_text(path.read_text().replace('"tensor_id"', '"ignored"'))
    inferred_shapes, inferred = makers()
    pairs = [(a, b) for name in recorded for a, b in zip(recorded[name], inferred[name], strict=True) if a]
    # A cast that changes nothing cannot be told from the call before it.
    wrong = [b for a, b in pairs if a.source.call.name != b.source.call.name]
    assert inferred_shapes == shapes
    assert all(link.source.call.api in ("Tensor.float", "Tensor.to") for link in wrong)
    assert len(wrong) < len(pairs) / 8


@pytest.mark.parametrize("name", ["ms-llama-stats", "pt-llama-gpu-stats", "pt-gpt2-stats", "pt-resnet-mix"])
def test_real_dumps_give_one_connected_readable_graph(corpus, tmp_path, name):
    with open_dumps(corpus / name) as dumps:
        drawing = draw_graph(dumps, tmp_path)
    graph = drawing.graph
    assert not drawing.found
    assert summary_of(tmp_path)["drawn"] < 90
    assert set(graph.functions) - {edge.producer for edge in graph.edges} == {graph.functions[-1]}
    assert any("is inferred from the tensors' statistics" in word for word in words_of(tmp_path))


def test_the_command_colours_by_verdict_and_keeps_dump_text_as_text(tmp_path, capsys):
    odd = 'Mint.<b>&amp;"\\N.0'
    x, y = tensor([4]), tensor([4], high=3.0)
    dump = write_dump(
        tmp_path / "dump", call(odd, [x], [y], grads=[x], gradients=[x]), call("Mint.abs.0", [y], [x], grads=[x])
    )
    results = tmp_path / "result.csv"
    results.write_text("API Name,Forward Test Success,Backward Test Success,Message\nMint.abs.0,pass,error,\n")
    out = tmp_path / "out"
    assert main(["graph", str(dump), "-o", str(out)]) == 0
    assert main(["graph", str(dump), "-o", str(out), "--results", str(results)]) == 1
    assert "First error: Mint.abs.0" in capsys.readouterr().out
    assert {odd, f"{odd} output 0", "pink: error", "value -2 to 3"} <= set(words_of(out))


def test_a_graph_needs_no_program_of_the_system(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    draw_graph(write_dump(tmp_path, call("Mint.abs.0", [tensor([4])], [tensor([4])])), tmp_path / "out")
    assert "Mint.abs.0" in words_of(tmp_path / "out")


def test_unlike_calls_are_folded_too_unless_asked_for(tmp_path):
    specs = [tensor([size]) for size in range(1, 602)]
    calls = [call(f"Mint.pad.{n}", [specs[n]], [specs[n + 1]], grads=[specs[n + 1]]) for n in range(600)]
    draw_graph(write_dump(tmp_path, *calls), tmp_path / "out", expand="*.300")
    assert summary_of(tmp_path / "out")["drawn"] < 80
    assert "Mint.pad.300" in words_of(tmp_path / "out")


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.integers(1, 9), st.lists(st.integers(0, 9), max_size=9))
def test_what_is_called_a_repeat_is_one(layer, times, rest):
    keys = rest + layer * times + rest
    found = list(repeats(keys, 0, len(keys)))
    assert all(keys[start : end - period] == keys[start + period : end] for start, end, period in found)
    assert found or len(layer) * (times - 1) < 30


def test_a_live_pytorch_tensor(tmp_path):
    model, inputs = decoder("pytorch", layers=6)
    loss = model(*inputs)
    drawing = draw_graph(loss, tmp_path, model=model)
    assert all(parameter.grad is None for parameter in model.parameters())
    loss.backward()
    (edge,) = (edge for edge in drawing.graph.edges if edge.name == "layers.0.up")
    weight = model.layers[0].up
    assert (edge.value.shape, edge.value.device, edge.value.max) == ((48, 32), "cpu", weight.max().item())
    assert edge.gradient.norm == pytest.approx(weight.grad.norm().item(), rel=1e-5)
    assert all(edge.value for edge in drawing.graph.edges)
    assert not drawing.found
    assert summary_of(tmp_path)["drawn"] < len(drawing.graph.functions) / 2
    assert "layers.0" in words_of(tmp_path)
    after = draw_graph(loss, tmp_path)
    assert "Draw before backward()" in after.graph.notes[0]
    assert all(edge.value for edge in after.graph.edges)


def test_a_live_graph_names_the_function_whose_gradient_overflows(tmp_path):
    x = torch.zeros(3, requires_grad=True)
    assert draw_graph((x * 2).sqrt().sum(), tmp_path).graph.first.function == "SqrtBackward0"
    for source in (torch.zeros(3), 3):
        with pytest.raises(OptionError):
            draw_graph(source, tmp_path)


PADDLE = """
import sys, paddle
from checker.analysis.graph import draw_graph

def step():
    model = paddle.nn.Sequential(paddle.nn.Linear(3, 4), paddle.nn.Tanh(), paddle.nn.Linear(4, 3))
    a, b = paddle.split(model(paddle.randn([5, 3])), [1, 2], 1)
    joined = paddle.concat([a * 2, b.exp(), a * b], 1)
    loss = (paddle.linalg.multi_dot([joined.t(), joined.sin()]) ** 2).mean()
    for given in (None, model):
        drawing = draw_graph(loss, sys.argv[1], model=given)
        assert not drawing.found and all(p.grad is None for p in model.parameters())
        assert all(edge.value and edge.gradient for edge in drawing.graph.edges), drawing.graph.edges
    loss.backward()
    (edge,) = (edge for edge in drawing.graph.edges if edge.name == "0.weight")
    assert (edge.value.shape, edge.value.device) == ((3, 4), "cpu")
    assert abs(edge.gradient.norm / float(model[0].weight.grad.norm()) - 1) < 1e-5
    assert "Draw before backward()" in draw_graph(loss, sys.argv[1]).graph.notes[0]
    x = paddle.to_tensor([0.0, 1.0], stop_gradient=False)
    assert draw_graph(paddle.sqrt(x * 2).sum(), sys.argv[1]).graph.first.function == "SqrtGradNode"

step()
"""


def test_a_live_paddle_tensor(tmp_path):
    """In a process of its own: Paddle replaces signal handlers and brings its own OpenMP."""
    if not find_spec("paddle"):
        pytest.skip("the paddle extra is not installed")
    done = subprocess.run([sys.executable, "-c", PADDLE, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
