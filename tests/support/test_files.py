import os
import subprocess
import sys

import pytest

from ffncc import InputError
from ffncc.support.files import Output, atomic_write, writing
from ffncc.support.inputs import one_command, protect


def write(output, content=b"new"):
    with atomic_write(output) as file:
        file.write(content)


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path):
    (tmp_path / "out").write_text("earlier")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "out") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "earlier")]


def test_a_private_file_stays_private_and_a_link_stays_a_link(tmp_path):
    (tmp_path / "out").touch(0o600)
    (tmp_path / "link").symlink_to("out")
    with atomic_write(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "link").is_symlink()
    assert ((tmp_path / "out").stat().st_mode & 0o777, (tmp_path / "out").read_text()) == (0o600, "new")


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to(path)])
def test_what_is_not_a_regular_file_is_left_alone(tmp_path, make):
    make(tmp_path / "out")
    with pytest.raises(InputError, match="not a regular file"), atomic_write(tmp_path / "out"):
        pass
    assert not (tmp_path / "out").is_file()


@pytest.mark.skipif(os.geteuid(), reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner_and_its_group(tmp_path):
    write(tmp_path / "out")
    os.chown(tmp_path / "out", 12, 34)
    write(tmp_path / "out")
    assert ((tmp_path / "out").stat().st_uid, (tmp_path / "out").stat().st_gid) == (12, 34)


def test_if_one_file_is_refused_none_is_replaced(tmp_path):
    write(tmp_path / "first", b"ours")
    write(tmp_path / "second", b"theirs")
    with pytest.raises(InputError, match=r"second: .* did not write"), writing() as files:
        for name in ("first", "second"):
            with files.open(Output(tmp_path / name, b"ours", named=False)) as file:
                file.write(b"ours again")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "first": "ours",
        "second": "theirs",
    }


def test_a_file_that_appears_during_the_work_is_not_replaced(tmp_path):
    with pytest.raises(InputError, match="did not write"), atomic_write(Output(tmp_path / "a", named=False)):
        (tmp_path / "a").write_text("theirs")
    assert (tmp_path / "a").read_text() == "theirs"


def test_only_a_program_may_replace_an_earlier_output_that_it_read(tmp_path):
    write(output := Output(tmp_path / "out", b"ours"), b"ours")
    with one_command(), pytest.raises(InputError, match="would replace the input"):
        protect(output.path)
        write(output)
    protect(output.path)
    write(output)
    assert (tmp_path / "out").read_text() == "new"


def test_an_error_without_a_number_still_gives_its_reason(tmp_path):
    with pytest.raises(InputError, match="cannot write it: 9 requested"), atomic_write(tmp_path / "out"):
        raise OSError("9 requested and 0 written")


def test_a_writers_folder_stays_while_it_lives_and_goes_once_it_is_killed(tmp_path):
    code = (
        "import sys, ffncc.support.files as f\nwith f.atomic_write(sys.argv[1]): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "slow"], **pipes) as writer:
        writer.stdout.readline()
        [folder] = tmp_path.iterdir()
        for path in (folder, *folder.iterdir()):
            os.utime(path, (0, 0))
        write(tmp_path / "out")
        assert folder.exists()
        writer.kill()
    os.utime(folder)
    write(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("name", "is_old", "is_removed"),
    [
        (".0123456789abcdef.partial/0", True, True),
        (".0123456789abcdef.partial/0", False, False),
        (".download.partial/film.mkv", True, False),
        (".download.partial", True, False),
        ("out.onnx.partial", True, False),
    ],
)
def test_remains_without_a_lock_go_once_they_are_old_and_surely_ours(name, is_old, is_removed, tmp_path):
    (remains := tmp_path / name).parent.mkdir(exist_ok=True)
    remains.write_text("half")
    for path in (remains, remains.parent) if is_old else ():
        os.utime(path, (0, 0))
    write(tmp_path / "out.onnx")
    assert (remains.exists(), len(list(tmp_path.iterdir()))) == (not is_removed, 2 - is_removed)
