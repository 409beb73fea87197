import json
import string
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from checker import snapshot
from checker.errors import InputError, LimitError
from checker.training.snapshot.secrets import Censor
from checker.training.snapshot.settings import read_settings
from checker.training.snapshot.shell import of_script

LAUNCH = """#!/bin/bash
# --lr 5, in a comment that's not code
export CUDA_DEVICE_MAX_CONNECTIONS=1
LR=${LR:-3e-4}; TP=2  # trailing
if [ $# -gt 0 ]; then SIZE=7; else SIZE=13; fi
GPT_ARGS="
    --tensor-model-parallel-size ${TP} \\
    --lr $LR \\
    --swiglu \\
    --min-delta -0.5
"
DATA_ARGS=(
    --split 949,50,1
    --tokenizer-type GPT2BPETokenizer
    # --unused 1 \\
    --no-shuffle
)
torchrun --nproc_per_node 8 pretrain.py --bf16 $GPT_ARGS --fp8 "${DATA_ARGS[@]}" model.dropout=0.1 \\
    --betas 0.9 0.95 --lr-decay-style="cosine" -b 32 2>&1 | tee log.txt
"""
EXPECTED = {
    **{"CUDA_DEVICE_MAX_CONNECTIONS": "1", "LR": "3e-4", "TP": "2", "SIZE": "7", "SIZE #2": "13"},
    **{"tensor-model-parallel-size": "2", "lr": "3e-4", "swiglu": "true", "min-delta": "-0.5", "split": "949,50,1"},
    **{
        "tokenizer-type": "GPT2BPETokenizer",
        "no-shuffle": "true",
        "nproc_per_node": "8",
        "bf16": "true",
        "fp8": "true",
    },
    **{"model.dropout": "0.1", "betas": "0.9,0.95", "lr-decay-style": "cosine", "b": "32"},
}

# Every planted secret holds "sesame" or 24680.
SECRETS = """
export HF_TOKEN=hf_sesame WANDB_API_KEY="sesame"
DB_PASSWORD='a --sesame b=sesame2'
X=sesamex
export https_proxy=http://me:sesame@proxy.example:80
sshpass -p sesamey ssh node1; mysql -p 24680; mysql -psesame
echo Bsesame1== | base64 -d; DB_PASS=24680; MY_TOKEN=24680; mysql -psesame_a 5
wandb login sesamez; huggingface-cli login --token sesame3
curl -u me:sesame4 -H "Authorization: Bearer sesame5" --header "X-Key: sesame6" --user me:sesame7
git clone https://sesame8@example.org/repo  # password: sesame9
python train.py --run-name run-$HF_TOKEN --data-path s3://id:sesame@bucket/data --hub_token=sesame10 --pin 24680 \\
    --data 'https://example.org/x?sig=sesame11' --password abc=sesame12 --lr 0.25 --max-tokens 512
"""


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_megatron_style_script(tmp_path, line_end):
    (tmp_path / "RUN.SH").write_bytes(LAUNCH.replace("\n", line_end).encode("utf-8-sig"))
    assert dict(read_settings(tmp_path / "RUN.SH").named) == EXPECTED


def test_yaml_with_merges_and_tags_of_other_programs(tmp_path):
    (tmp_path / "a.yml").write_text("a: &a {x: 1, y: 2}\nb: {<<: *a, y: !ref 3}\nc: [{z: !!python/tuple [4, 5]}]")
    assert dict(read_settings(tmp_path / "a.yml").named) == {
        "a.x": "1",
        "a.y": "2",
        "b.x": "1",
        "b.y": "3",
        "c.0.z": "4,5",
    }


def test_no_secret_reaches_the_snapshot(tmp_path, monkeypatch):
    nested = {
        "wandb": {"apiKey": "sesame", "project": "p"},
        "auth": {"name": "sesamea", "number": 24680},
        "env": [{"name": "TOKEN", "value": "sesameb"}, {"name": "DB_PASSWORD", "value": 24680}],
        "data": {"path": "postgres://me:sesamec@db/x", "eos_token_id": 2, "ak": "sesamed"},
        "model_name": "ghp_sesame0a1B2c3D4e5F6g7H8i9J0",
        "sesame0a1B2c3D4e5F6g7H8": True,
    }
    files = {"run.sh": SECRETS, "a.json": json.dumps(nested), "a.yaml": yaml.safe_dump(nested)}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for name in ("AWS_SECRET_ACCESS_KEY", "ANYTHING", "MS_CLIENT_SECRET", "TORCH_EXTRA", "NCCL_TOKEN"):
        monkeypatch.setenv(name, f"sesame{name}")
    monkeypatch.setenv("MS_OBS_CONFIG", "ak:sesameh;sk:sesamei")
    monkeypatch.setenv("TORCH_HOME", "https://me:sesame@example.org")
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
    monkeypatch.setattr(
        sys, "argv", ["train.py", "sesamee", "--api-key", "sesamef", "db.password=24680", "--x=sesameg"]
    )
    snapshot(tmp_path / "s.json", files=[tmp_path / name for name in files], hyperparameters=nested).close()
    taken = json.loads((tmp_path / "s.json").read_text())["ranks"]["0"]
    del taken["switches"]["torch.initial_seed" if "torch" in sys.modules else "machine"]  # a long random number
    assert [line for line in json.dumps(taken, indent=0).splitlines() if "sesame" in line or "24680" in line] == []
    assert "ANYTHING" not in taken["environment"]
    assert taken["environment"]["PYTORCH_NPU_ALLOC_CONF"] == "expandable_segments:True"
    script = taken["hyperparameters"]["run.sh"]
    assert (script["lr"], script["max-tokens"], taken["hyperparameters"]["a.yaml"]["data.eos_token_id"]) == (
        "0.25",
        "512",
        "2",
    )


def test_hidden_text_still_shows_a_difference_but_its_credentials_do_not():
    urls = ("https://a:b@host/train?sig=1", "https://c:d@host/train?sig=2", "https://a:b@host/test")
    first, same, other = (Censor([]).value("data_url", url) for url in urls)
    assert first == same != other


@given(
    st.randoms(use_true_random=False),
    st.integers(24, 64),
    st.sampled_from([string.hexdigits[:16], string.ascii_letters + string.digits]),
)
def test_a_generated_token_is_hidden_under_any_name(source, length, alphabet):
    token = "".join(source.sample(alphabet * 4, length))
    assert token not in Censor([]).value("model_name", f"models/{token}")


@given(st.text("-=$(){}\"'\\ \n#;ab1"))
def test_any_script_can_be_read(text):
    assert all(name for name, _ in of_script(text).named)


def test_missing_and_huge_files_are_refused(tmp_path):
    laughs = "a0: &a0 [[1]]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    merges = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
    for name, text in {"a.yaml": laughs, "b.sh": "x" * 2**21}.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(LimitError, match=name):
            read_settings(tmp_path / name)
    with pytest.raises(InputError, match="No such file"):
        read_settings(tmp_path / "absent.yaml")
    (tmp_path / "e.yaml").write_text(merges)
    assert dict(read_settings(tmp_path / "e.yaml").named)["a40.x"] == "1"
