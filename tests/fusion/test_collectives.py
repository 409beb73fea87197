import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from checker.dump.files import tensor_path
from checker.dump.model import tensor_specs
from checker.dump.reader import read_dump
from checker.records import Status
from tests.dumps import call, tensor, write_dump

SENT = np.random.default_rng(0).normal(size=(4, 2, 6)).astype(np.float32)


@pytest.fixture(scope="module")
def judge(results):
    def verdicts(dump):
        return {name: result.forward for name, result in results(dump, "*Distributed.*", "Primitive.*").items()}

    return verdicts


@pytest.fixture(scope="module")
def gloo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo") / "dump"
    subprocess.run([sys.executable, Path(__file__).with_name("gloo_ranks.py"), folder], check=True, timeout=200)
    return folder


def named(verdicts, status):
    return {name for name, verdict in verdicts.items() if verdict.status is status}


def test_every_real_collective_passes_where_it_is_received(gloo, judge):
    verdicts = judge(gloo)
    senders = {
        f"rank{rank}/Distributed.{name}.0" for name, ranks in (("reduce", "02"), ("gather", "12")) for rank in ranks
    }
    assert len(verdicts) == 49
    assert set(verdicts) - named(verdicts, Status.PASS) == senders
    assert all("only sends" in verdicts[name].message for name in senders)


def test_a_damaged_output_is_found_on_its_own_rank(gloo, judge, tmp_path):
    copy = shutil.copytree(gloo, tmp_path / "dump")
    dump = read_dump(copy / "step0" / "rank1" / "dump.json")
    damaged = [c for c in dump.calls if c.api.startswith("Distributed.") and c.api != "Distributed.gather"]
    for record in damaged:
        spec = tensor_specs(record.outputs)[0]
        path, spec_name = tensor_path(dump.path.parent, spec), f"damaged.{record.name}.pt"
        torch.save(torch.load(path).roll(1), path.with_name(spec_name))
        text = dump.path.read_text()
        at = text.index(spec.data_name, text.index('"output"', text.index(f'"{record.name}.forward"')))
        dump.path.write_text(text[:at] + spec_name + text[at + len(spec.data_name) :])
    assert named(judge(copy), Status.ERROR) == {f"rank1/{record.name}" for record in damaged}


def test_an_asynchronous_output_that_msprobe_may_have_read_early_is_a_warning(judge, tmp_path):
    def records(rank):
        return [call("Distributed.all_reduce.0", [SENT[rank]], [SENT[rank], None], {"async_op": True})]

    verdicts = judge(write_ranks(tmp_path, range(2), records)).values()
    assert [(verdict.status, "async_op" in verdict.message) for verdict in verdicts] == [(Status.WARNING, True)] * 2


@pytest.mark.parametrize("gone", ["rank0", "rank2"])
def test_a_missing_rank_is_named_and_raises_no_alarm(gloo, judge, tmp_path, gone):
    copy = shutil.copytree(gloo, tmp_path / "dump", ignore=shutil.ignore_patterns(gone))
    verdicts = judge(copy)
    assert not named(verdicts, Status.ERROR) | named(verdicts, Status.WARNING)
    assert f"rank {gone[-1]} takes part" in verdicts["rank1/Distributed.all_reduce.0"].message


def write_ranks(folder, ranks, records):
    for rank in ranks:
        write_dump(folder / "step0" / f"rank{rank}", *records(rank))
    return folder


def test_mindspore_returns_or_fills_its_results(judge, tmp_path):
    def records(rank):
        mine, both = SENT[rank], SENT[:2]
        return [
            call("Distributed.all_reduce.0", [mine], [both.max(0), None], {"op": "max", "group": "hccl_world_group"}),
            call("Distributed.all_gather_into_tensor.0", [mine], [both.reshape(4, 6), None]),
            call("Distributed.all_to_all_with_output_shape.0", [[[6], [6]], list(mine)], [list(both[:, rank]), None]),
            call("MintDistributed.reduce_scatter_tensor.0", [mine[0], mine], [both.sum(0)[rank], mine]),
            call("MintDistributed.broadcast.0", [mine, 1], [SENT[1], 1]),
            call("Primitive.reduce.AllReduce.0", [mine], [both.min(0)]),
        ]

    assert len(named(judge(write_ranks(tmp_path, range(2), records)), Status.PASS)) == 12


def test_a_mismatch_is_an_error_only_once_the_ranks_are_confirmed(judge, tmp_path):
    def reductions(*totals):
        return lambda rank: [call(f"Distributed.all_reduce.{n}", [SENT[rank]], [x]) for n, x in enumerate(totals)]

    of_four, of_two = SENT.sum(0), SENT[:2].sum(0)
    partial = judge(write_ranks(tmp_path / "partial", range(2), reductions(of_four)))
    assert all("does not say which ranks" in verdict.message for verdict in partial.values())
    assert len(named(partial, Status.WARNING)) == 2
    whole = judge(write_ranks(tmp_path / "whole", range(2), reductions(of_four, of_two)))
    assert named(whole, Status.ERROR) == {f"rank{rank}/Distributed.all_reduce.0" for rank in range(2)}


@pytest.mark.parametrize(
    ("ranks", "records", "words"),
    [
        ([0], lambda _: [call("Distributed.all_reduce.0", [SENT[0]], [SENT[0]])], "all its ranks"),
        ([0, 1], lambda _: [call("Distributed.all_reduce.0", [tensor([2])], [tensor([2])])], 'task "tensor"'),
        (
            [0, 1],
            lambda rank: [call(f"Distributed.all_reduce.{n}", [SENT[0]], [SENT[0]]) for n in range(rank + 1)],
            "cannot be paired",
        ),
        ([0, 1], lambda rank: [call("Distributed.all_reduce.0", [SENT[rank:]], [SENT[rank:]])], "not be of one call"),
    ],
)
def test_what_cannot_be_judged_says_why(judge, tmp_path, ranks, records, words):
    assert all(words in verdict.message for verdict in judge(write_ranks(tmp_path, ranks, records)).values())
