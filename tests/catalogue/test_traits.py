import subprocess
import sys
from fnmatch import filter as matching

import pytest

from bench_functions import traits
from bench_functions.catalogue import table
from bench_functions.traits import Trait, has_trait, is_communication
from checker.plan.collectives import collective_apis


def test_each_name_means_an_api_of_the_catalogue(monkeypatch):
    synonyms = dict(traits.SYNONYMS)
    monkeypatch.setattr(traits, "SYNONYMS", {})
    apis = [api for framework in ("mindspore", "pytorch") for api in (*table(framework), *collective_apis(framework))]
    spellings = set(map(traits.operation.__wrapped__, apis))
    operations = {synonyms.get(name, name) for name in spellings}
    names = [*" ".join(traits.TRAITS).split(), *synonyms.values(), *traits.RELATED, *traits.RELATED.values()]
    assert [name for name in names if not matching(operations, name)] == []
    assert synonyms.keys() - spellings <= {"swish"}


@pytest.mark.parametrize(
    ("api", "trait", "expected"),
    [
        ("Tensor.__itruediv__", Trait.DIVIDES, True),
        ("NPU.npu_fusion_attention", Trait.WORKSPACE, True),
        ("Tensor.masked_fill_", Trait.WRITES_CONSTANTS, True),
        ("Torch.tensordot", Trait.WRITES_CONSTANTS, False),
        ("Functional.normalize", Trait.RANDOM, False),
        ("Functional.avg_pool1d", Trait.STEPS_BACKWARD, False),
    ],
)
def test_traits_follow_the_operator_and_not_a_part_of_its_name(api, trait, expected):
    assert has_trait(api, trait) is expected


def test_only_collectives_communicate():
    apis = ("Distributed.irecv", "Primitive.AllReduce", "Primitive.Receive", "Primitive.BroadcastTo", "Mint.scatter")
    assert list(map(is_communication, apis)) == [True, True, True, False, False]


def test_the_analyses_start_without_a_framework():
    imports = "import sys, checker.analysis.compare, checker.analysis.graph; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", imports]).returncode == 0
