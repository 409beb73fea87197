import pytest

from checker.errors import OutputError
from checker.reports.folder import claim, lock, writing


def test_earlier_results_move_aside_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    stamps = []
    for number in range(3):
        stamps.append(claim(tmp_path))
        assert not (tmp_path / "repro").exists()
        (tmp_path / "repro").mkdir()
        (tmp_path / "summary.json").write_text(str(number))
    assert len(set(stamps)) == 3
    assert [(tmp_path / "earlier" / stamp / "summary.json").read_text() for stamp in stamps[:2]] == ["0", "1"]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_another_command_moves_all_the_files_of_the_one_before(tmp_path):
    first = claim(tmp_path, "compare", ["compare.csv"])
    (tmp_path / "compare.csv").touch()
    claim(tmp_path)
    assert (tmp_path / "earlier" / first / "compare.csv").exists()


def test_a_file_of_the_users_is_never_replaced(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(OutputError, match=r"report\.html is not from apicheck"):
        claim(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_folder_has_one_writer_at_a_time(tmp_path):
    with lock(tmp_path), pytest.raises(OutputError, match="another apicheck"), lock(tmp_path):
        pass
    with lock(tmp_path) as folder:
        assert folder == tmp_path


def test_a_file_in_place_of_the_folder_is_explained(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(OutputError, match=r"cannot write .*out"):
        claim(tmp_path / "out")


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), writing(tmp_path / "file") as file:
        file.write("new")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
