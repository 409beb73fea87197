import gzip
import io
import json
import shutil
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checker.dump import archives
from checker.dump.files import tensor_path
from checker.dump.model import Site, TensorSpec
from checker.dump.reader import read_dump
from checker.dump.sites import read_sites
from checker.dump.sources import open_dumps, peek
from checker.errors import InputError, LimitError
from tests.dumps import call, write_dump

ABS = call("Mint.abs.0", [np.arange(3, dtype="float32")], [])
LABELS = ["step2/rank2/", "step2/rank10/", "step10/rank0/"]


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    root = tmp_path_factory.mktemp("steps") / "dump"
    for label in LABELS:
        write_dump(root / label, ABS)
    return root


def pack(root, kind, folder):
    """As an upload: the archive's name says nothing."""
    return shutil.move(shutil.make_archive(str(folder / "packed"), kind, root.parent, root.name), folder / "body")


def labels(path, **options):
    with open_dumps(path, **options) as dumps:
        return [dump.label for dump in dumps]


def write_tar(path, *members):
    with tarfile.open(path, "w:gz") as tar:
        for name, content, fields in members:
            info = tarfile.TarInfo(name)
            for key, value in {"size": len(content), **fields}.items():
                setattr(info, key, value)
            tar.addfile(info, io.BytesIO(content))
    return path


def test_folders_are_labelled_in_natural_order(steps):
    assert labels(steps) == LABELS
    assert labels(steps / "step2") == LABELS[:2]
    assert labels(steps / "step10") == labels(steps / "step10/rank0/dump.json") == [""]
    assert peek(steps) == ("mindspore", "tensor")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar", "bztar"])
def test_archives_read_like_their_folder(steps, tmp_path, kind):
    archive = pack(steps, kind, tmp_path)
    with open_dumps(archive, tmp_path / "scratch") as dumps:
        assert [(dump.label, dump.step) for dump in dumps] == list(zip(LABELS, (2, 2, 10), strict=True))
        assert np.load(tensor_path(dumps[0].path.parent, dumps[0].calls[0].args[0])).tolist() == [0, 1, 2]
    assert not any((tmp_path / "scratch").iterdir())
    assert peek(archive) == ("mindspore", "tensor")
    with pytest.raises(LimitError, match="limit of 500 bytes"):
        labels(archive, max_unpacked=500)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_that_is_cut_short_loses_no_rank_silently(steps, tmp_path, kind):
    archive = pack(steps, kind, tmp_path)
    content = archive.read_bytes()
    for end in range(0, len(content), 512 if kind == "tar" else 61):
        archive.write_bytes(content[:end])
        try:
            assert labels(archive) == LABELS
        except InputError as error:
            assert "cut short" in str(error) or "not a dump" in str(error)


@settings(max_examples=100)
@given(st.sampled_from(["zip", "tar", "gztar"]), st.floats(0, 1), st.binary(min_size=1, max_size=4))
def test_a_damaged_archive_is_read_or_refused(steps, tmp_path_factory, kind, where, patch):
    archive = pack(steps, kind, tmp_path_factory.mktemp("damaged"))
    content = archive.read_bytes()
    start = int(where * len(content))
    archive.write_bytes(content[:start] + patch + content[start + len(patch) :])
    try:
        assert len(labels(archive)) == len(LABELS)
    except InputError as error:
        assert "body" in str(error)


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "..\\escaped", "{outside}"])
def test_members_cannot_leave_the_scratch_folder(tmp_path, name):
    name = name.format(outside=tmp_path / "escaped")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        zipped.writestr(name, "x")
    for archive in (tmp_path / "a.zip", write_tar(tmp_path / "a.tgz", (name, b"x", {}))):
        with pytest.raises(InputError, match="outside its own folder"):
            labels(archive, scratch=tmp_path)
    assert not (tmp_path / "escaped").exists()


def test_links_in_a_tar_reach_only_its_own_members(steps, tmp_path):
    content = (steps / LABELS[0] / "dump.json").read_bytes()
    archive = write_tar(
        tmp_path / "a.tgz",
        ("rank0", b"", {"type": tarfile.SYMTYPE, "linkname": "rank1"}),
        ("rank0/dump.json", content, {}),
        ("rank1/dump.json", b"", {"type": tarfile.LNKTYPE, "linkname": "rank0/dump.json"}),
    )
    assert labels(archive) == ["rank0/", "rank1/"]


@pytest.mark.parametrize("link", ["/elsewhere", "../../elsewhere", "../not-packed"])
def test_a_linked_rank_that_was_not_packed_is_refused(steps, tmp_path, link):
    content = (steps / LABELS[0] / "dump.json").read_bytes()
    write_tar(
        tmp_path / "a.tgz",
        ("step0/rank0/dump.json", content, {}),
        ("step0/rank1", b"", {"type": tarfile.SYMTYPE, "linkname": link}),
    )
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        zipped.writestr("step0/rank0/dump.json", content)
        entry = zipfile.ZipInfo("step0/rank1")
        entry.external_attr = 0o120777 << 16
        zipped.writestr(entry, link)
    for name in ("a.tgz", "a.zip"):
        with pytest.raises(InputError, match="step0/rank1 as a link"):
            labels(tmp_path / name)


@pytest.mark.parametrize("left", [None, "dump_tensor_data/0.npy", "construct.json", "dump (1).json"])
def test_a_rank_without_its_dump_is_refused(tmp_path, left):
    write_dump(tmp_path / "dump/step0/rank0", ABS)
    crashed = tmp_path / "dump/step0/rank1"
    (crashed / (left or "x")).parent.mkdir(parents=True)
    if left:
        (crashed / left).touch()
    for source in (tmp_path / "dump", pack(tmp_path / "dump", "gztar", tmp_path)):
        with pytest.raises(InputError, match=r"step0/rank1 has no dump\.json"):
            labels(source)


def test_other_folders_and_links_beside_the_ranks(steps, tmp_path):
    root = tmp_path / "dump"
    write_dump(root / "node0/step0/rank0", ABS)
    (root / "graph/step0/rank0").mkdir(parents=True)
    (root / "latest").symlink_to("node0")
    (tmp_path / "corpus").mkdir()
    (root / "data").symlink_to(tmp_path / "corpus")
    assert labels(root) == [""]
    (root / "node1").symlink_to(steps)
    with pytest.raises(InputError, match="node1 is a link out"):
        labels(root)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_joined_archives_are_refused(steps, tmp_path, kind):
    parts = [pack(steps / step, kind, tmp_path).read_bytes() for step in ("step2", "step10")]
    (tmp_path / "body").write_bytes(b"".join(parts))
    with pytest.raises(InputError, match="several archives"):
        labels(tmp_path / "body")


@pytest.mark.parametrize("kind", ["zip", "gztar", "xztar", "bztar"])
def test_no_flipped_bit_reaches_a_tensor(tmp_path, kind):
    values = np.random.default_rng(0).normal(size=20_000).astype("float32")
    archive = pack(write_dump(tmp_path / "dump", call("Mint.abs.0", [values], [])).parent, kind, tmp_path)
    content = archive.read_bytes()
    for place in range(2000, len(content) - 2000, 7001):
        archive.write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
        with pytest.raises(InputError, match="body"):
            labels(archive)


def test_what_cannot_be_unpacked_is_named(steps, tmp_path):
    archive = pack(steps, "zip", tmp_path)
    content = archive.read_bytes()
    method = content.rindex(b"PK\x01\x02") + 10
    archive.write_bytes(content[:method] + b"\x09" + content[method + 1 :])
    with pytest.raises(InputError, match="Deflate64"):
        labels(archive)
    archive.write_bytes(b"7z\xbc\xaf\x27\x1c")
    with pytest.raises(InputError, match="7-Zip"):
        labels(archive)


def test_what_a_killed_process_unpacked_is_removed_by_the_next(steps, tmp_path):
    archive, scratch = pack(steps, "tar", tmp_path), tmp_path / "scratch"
    code = "import sys; from checker.dump.sources import *\nwith open_dumps(*sys.argv[1:]): input('unpacked\\n')"
    command = [sys.executable, "-c", code, archive, scratch]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline() == b"unpacked\n"
        assert labels(archive, scratch=scratch) == LABELS
        assert len(list(scratch.rglob("dump.json"))) == len(LABELS)
        other.kill()
    labels(archive, scratch=scratch)
    assert not any(scratch.iterdir())


def test_bombs_are_refused(steps, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="header is larger"):
        labels(write_tar(tmp_path / "a.tgz", ("a", b"", {"pax_headers": {"comment": "x" * 2**21}})))
    (tmp_path / "body").write_bytes(gzip.compress(b'{"data": {' + b" " * 2**22))
    with pytest.raises(LimitError):
        labels(tmp_path / "body", max_unpacked=2**20)
    monkeypatch.setattr(archives, "MAX_MEMBERS", 3)
    with pytest.raises(LimitError, match="3 members"):
        labels(pack(steps, "tar", tmp_path))


def test_errors_name_the_archive_and_the_member(tmp_path):
    with pytest.raises(InputError, match=r"a\.tgz/rank0/dump\.json is cut short"):
        labels(write_tar(tmp_path / "a.tgz", ("rank0/dump.json", b'{"data": {', {})))


def test_folders_without_a_usable_dump(steps, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        labels(tmp_path / "absent")
    with pytest.raises(InputError, match=r"holds no dump\.json"):
        labels(tmp_path)
    assert peek(tmp_path) == (None, None)
    write_dump(tmp_path, ABS).rename(tmp_path / "api_info.json")
    assert labels(tmp_path) == [""]
    (tmp_path / "rank1").symlink_to(steps / LABELS[0])
    with pytest.raises(InputError, match="link out of the dump's folder"):
        labels(tmp_path)


def test_tensor_files_are_found_only_beside_the_dump(tmp_path):
    folder = write_dump(tmp_path / "dump", ABS).parent
    for path in (tmp_path / "outside.npy", folder / "beside.npy"):
        path.touch()
    (folder / "dump_tensor_data/link.npy").symlink_to(tmp_path / "outside.npy")

    def find(name):
        return tensor_path(folder, TensorSpec("float32", (3,), data_name=name))

    assert (find("0.npy"), find("beside.npy")) == (folder / "dump_tensor_data/0.npy", folder / "beside.npy")
    for name in ("../../outside.npy", str(tmp_path / "outside.npy"), "link.npy"):
        with pytest.raises(InputError, match="outside the dump's folder"):
            find(name)
    for name in ("absent.npy", "x" * 999, "."):
        with pytest.raises(InputError, match="missing; put dump_tensor_data/ beside"):
            find(name)


FRAMES = [
    "File /env/site-packages/mindspore/nn/cell.py, line 9, in __call__, \n return self.construct(x)",
    "File /work/a, b/model.py, line 42, in construct, \n y = mint.abs(x)",
]


@pytest.mark.parametrize("stacks", [{"Mint.abs.0.forward": FRAMES}, {"0": [["Mint.abs.0.forward"], FRAMES], "1": 5}])
@pytest.mark.parametrize("parent", ["Cell.layers.0.Block.forward.1", ["Cell.layers.0.Block.forward.1", 0]])
def test_a_site_is_the_innermost_frame_of_the_users_code(tmp_path, stacks, parent):
    dump = read_dump(write_dump(tmp_path, ABS))
    assert read_sites(dump, ["Mint.abs.0"]) == {}
    (tmp_path / "stack.json").write_text(json.dumps(stacks))
    (tmp_path / "construct.json").write_text(json.dumps({"Mint.abs.0.forward": parent, "cut": "short"})[:-5])
    site = Site("/work/a, b/model.py", 42, "construct", "y = mint.abs(x)", "layers.0")
    assert read_sites(dump, ["Mint.abs.0", "Mint.abs.1"]) == {"Mint.abs.0": site}


def test_every_real_dump_is_read_without_a_problem(corpus):
    folders = sorted([*corpus.glob("ms-*"), *corpus.glob("pt-*"), corpus / "labelled-kernels"])
    counts = {}
    for folder in folders:
        with open_dumps(folder) as (dump,):
            assert dump.framework == peek(folder)[0] == ("pytorch" if folder.name[:2] == "pt" else "mindspore")
            assert not any(found.problem or found.backward_problem for found in (*dump.calls, *dump.modules))
            counts[folder.name] = len(dump.calls)
    assert (counts["ms-llama-stats"], counts["pt-llama-gpu-stats"], counts["ms-api-sweep"]) == (1466, 502, 785)
