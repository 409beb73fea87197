"""Shards are cut here the way Megatron's layers hold them, and must merge into the unsharded model."""

import argparse
import enum
import itertools
import random
import shutil
import sys
import types

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

LAYERS, HIDDEN, FFN, VOCABULARY, EXPERTS = 8, 8, 12, 21, 4
LEGACY = {"linear_qkv": "query_key_value", "linear_proj": "dense", "linear_fc1": "dense_h_to_4h"}
LEGACY |= {"linear_fc2": "dense_4h_to_h", "input_layernorm": "input_norm", "final_layernorm": "final_norm"}


def whole_model(gated=True, experts=False):
    torch.manual_seed(0)
    mlp = {"linear_fc1.weight": (FFN * (1 + gated), HIDDEN), "linear_fc2.weight": (HIDDEN, FFN)}
    layer = {"input_layernorm.weight": (HIDDEN,), "self_attention.linear_qkv.weight": (16, HIDDEN)}
    layer |= {"self_attention.linear_qkv.bias": (16,), "self_attention.linear_proj.weight": (HIDDEN, HIDDEN)}
    layer |= {"self_attention.linear_proj.bias": (HIDDEN,)}
    for prefix in [f"mlp.experts.local_experts.{number}." for number in range(EXPERTS)] if experts else ["mlp."]:
        layer |= {prefix + name: shape for name, shape in mlp.items()}
    shapes = {f"decoder.layers.{number}.{name}": shape for number in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"embedding.word_embeddings.weight": (VOCABULARY, HIDDEN), "decoder.final_layernorm.weight": (HIDDEN,)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def piece(name, value, rank, size):
    if "linear_fc1" in name and len(value) == 2 * FFN:
        return torch.cat([half.chunk(size)[rank] for half in value.chunk(2)])
    if "word_embeddings" in name:
        value = torch.cat([value, torch.full((-VOCABULARY % (4 * size), HIDDEN), float(size))])
    if any(part in name for part in ("linear_qkv", "linear_fc1", "word_embeddings")):
        return value.chunk(size)[rank]
    return value.chunk(size, 1)[rank] if value.ndim == 2 else value


def chunk_of(model, stage, stages, tensor, tp, expert, ep):
    state, layers = {}, LAYERS // stages
    for name, value in model.items():
        parts = name.split(".")
        if "layers" in parts:
            owner, parts[2] = divmod(int(parts[2]), layers)
        else:
            owner = 0 if "embedding" in parts else stages - 1
        if "experts" in parts:
            holder, parts[6] = divmod(int(parts[6]), EXPERTS // ep)
            owner = owner if holder == expert else None
        if owner == stage:
            state[".".join(map(str, parts))] = piece(name, value, tensor, tp).clone()
    if stage == stages - 1 > 0:
        state["output_layer.weight"] = piece("word_embeddings", model["embedding.word_embeddings.weight"], tensor, tp)
    return state | {"decoder.final_layernorm._extra_state": torch.tensor([stage], dtype=torch.uint8)}


def as_legacy(state):
    renamed = {".".join(LEGACY.get(part, part) for part in name.split(".")): value for name, value in state.items()}
    encoder = {name.removeprefix("decoder."): value for name, value in renamed.items() if name.startswith("decoder")}
    embedding = {"word_embeddings": {"weight": state.get("embedding.word_embeddings.weight")}}
    head = {"weight": state.get("output_layer.weight")}
    return {"language_model": {"encoder": encoder, "embedding": embedding}, "word_embeddings_for_head": head}


def as_grouped(state, flat):
    grouped = {name: value for name, value in state.items() if "local_experts" not in name}
    for name, value in state.items():
        if "local_experts" in name:
            stem, _, rest = name.partition("local_experts.")
            number, linear, _ = rest.split(".")
            if flat:
                key = f"{stem}weight{linear[-1]}"
                joined = torch.cat([grouped.get(key, torch.empty(0)).flatten(), value.T.flatten()])
                grouped[key] = joined.view(HIDDEN, -1) if linear[-1] == "1" else joined.view(-1, HIDDEN)
            else:
                grouped[f"{stem}{linear}.weight{number}"] = value
    return grouped


def save(folder, model, tp=1, pp=1, vpp=1, ep=1, form=dict, vocab_size=VOCABULARY):
    module = types.ModuleType("megatron")
    module.ModelType = enum.Enum("ModelType", "encoder_or_decoder", module="megatron")
    args = argparse.Namespace(
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        expert_model_parallel_size=ep,
        num_experts=EXPERTS,
        make_vocab_size_divisible_by=4,
        vocab_size=vocab_size,
        untie_embeddings_and_output_weights=False,
        params_dtype=torch.float32,
        model_type=module.ModelType.encoder_or_decoder,
        modules={"a", "b"},
    )
    rng = [{"random_rng_state": random.getstate(), "np_rng_state": np.random.get_state()}]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "megatron", module)
        for tensor, stage, expert in itertools.product(range(tp), range(pp), range(ep)):
            name = f"mp_rank_{tensor:02d}" + f"_{stage:03d}" * (pp > 1) + f"_{expert:03d}" * (ep > 1)
            state = {"args": args, "checkpoint_version": 3.0, "rng_state": rng, "optimizer": {"m": torch.ones(tp)}}
            for virtual in range(vpp):
                chunk = chunk_of(model, virtual * pp + stage, pp * vpp, tensor, tp, expert, ep)
                state[f"model{virtual}" if vpp > 1 else "model"] = form(chunk)
            (folder / "iter_0000010" / name).mkdir(parents=True)
            torch.save(state, folder / "iter_0000010" / name / "model_optim_rng.pt")
    (folder / "latest_checkpointed_iteration.txt").write_text("10\r\n")
    return folder


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ({}, {"tp": 4}),
        ({"gated": False}, {"tp": 2, "pp": 2}),
        ({}, {"tp": 2, "pp": 2, "vpp": 2}),
        ({}, {"tp": 4, "pp": 4, "form": as_legacy, "vocab_size": None}),
        ({"experts": True}, {"tp": 2, "ep": 2}),
        ({"experts": True}, {"pp": 2, "ep": 2, "form": lambda state: as_grouped(state, flat=False)}),
        ({"experts": True}, {"tp": 2, "pp": 2, "ep": 2, "form": lambda state: as_grouped(state, flat=True)}),
    ],
)
def test_shards_merge_into_the_whole_model(tmp_path, compared, kind, layout):
    model = whole_model(**kind)
    torch.save(model, tmp_path / "whole.pt")
    status, rows = compared(tmp_path / "whole.pt", save(tmp_path / "shards", model, **layout))
    assert (status, set(rows)) == (0, set(model))


def test_a_difference_is_named_by_its_global_layer_across_layouts(tmp_path, compared):
    model = whole_model()
    first = save(tmp_path / "a", model, tp=2, pp=2, vpp=2)
    model["decoder.layers.5.mlp.linear_fc1.weight"][13, 0] += 0.5
    model["embedding.word_embeddings.weight"][-1, 0] += 0.25
    status, rows = compared(first, save(tmp_path / "b", model, tp=4) / "iter_0000010")
    errors = {name: float(row["Max Error"]) for name, row in rows.items() if row["Status"] != "same"}
    expected = {"decoder.layers.5.mlp.linear_fc1.weight": 0.5, "embedding.word_embeddings.weight": 0.25}
    assert (status, errors) == (1, pytest.approx(expected, rel=1e-6))


def test_a_replica_that_drifted_is_reported(tmp_path, compared):
    ranks = itertools.count()

    def drifting(state):
        state["decoder.final_layernorm.weight"] += next(ranks)
        return state

    first, second = save(tmp_path / "a", whole_model(), tp=2), save(tmp_path / "b", whole_model(), tp=2, form=drifting)
    status, rows = compared(first, second)
    assert (status, next(iter(rows))) == (1, "decoder.final_layernorm.weight (differing copy in mp_rank_01)")


def test_a_missing_rank_is_an_error(tmp_path, compared, capsys):
    folder = save(tmp_path / "a", whole_model(), tp=2, pp=2)
    shutil.rmtree(folder / "iter_0000010" / "mp_rank_01_001")
    assert compared(folder, folder)[0] == 2
    assert "tensor rank 1, pipeline stage 1 is missing" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_dist_with_stacked_layers_and_experts(tmp_path, compared):
    model = whole_model(experts=True)
    stacked = {name: value for name, value in model.items() if ".layers." not in name}
    for rest in [name.removeprefix("decoder.layers.0.") for name in model if ".layers.0." in name]:
        stacked[f"decoder.layers.{rest}"] = torch.stack([model[f"decoder.layers.{n}.{rest}"] for n in range(LAYERS)])
    for linear in ("linear_fc1.weight", "linear_fc2.weight"):
        experts = [stacked.pop(f"decoder.layers.mlp.experts.local_experts.{n}.{linear}") for n in range(EXPERTS)]
        stacked[f"decoder.layers.mlp.experts.experts.{linear}"] = torch.stack(experts, 1)
    dcp.save(stacked | {"rng_state/shard_0": "an object"}, checkpoint_id=tmp_path / "dist")
    (tmp_path / "dist" / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    status, rows = compared(tmp_path / "dist", save(tmp_path / "shards", model, tp=2, ep=2))
    assert (status, set(rows)) == (0, set(model))
