"""Who can read the files that `layerline run` writes: saved states and dumps."""

import os
import struct

import pytest

from layerline.errors import LayerlineError
from layerline_cli.commands.output_files import check_writable, replacing

ACL = "system.posix_acl_access"


@pytest.fixture(autouse=True)
def careless_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def mode_of(path):
    return path.stat().st_mode & 0o7777


def write(path):
    with replacing(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o077 == 0
        file.write(b"new")
    assert path.read_bytes() == b"new"


@pytest.mark.parametrize("mode", [None, 0o600, 0o400, 0o640, 0o644])
@pytest.mark.parametrize("linked", [False, True])
def test_a_file_keeps_its_mode_and_a_new_one_is_private(tmp_path, mode, linked):
    path = target = tmp_path / "state"
    if mode:
        target.touch(mode)
    if linked:
        (path := tmp_path / "link").symlink_to(target)
    write(path)
    assert (mode_of(target), path.is_symlink()) == (mode or 0o600, linked)
    assert set(tmp_path.iterdir()) == {path, target}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_it_keeps_its_owner_and_group(tmp_path):
    (path := tmp_path / "state").touch(0o640)
    os.chown(path, 1234, 5678)
    write(path)
    assert (path.stat().st_uid, path.stat().st_gid, mode_of(path)) == (1234, 5678, 0o640)


def test_it_turns_private_if_it_cannot_keep_its_group(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    (path := tmp_path / "state").touch(0o640)
    monkeypatch.setattr(os, "fchown", refuse)
    write(path)
    assert mode_of(path) == 0o600


def test_it_keeps_a_list_that_lets_one_user_in_and_not_the_group(tmp_path):
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    (path := tmp_path / "state").touch(0o600)
    try:
        os.setxattr(path, ACL, acl)
    except OSError:
        pytest.skip("this file system has no access lists")
    write(path)
    assert os.getxattr(path, ACL) == acl


def test_a_link_where_the_partial_file_is_expected_is_not_followed(tmp_path):
    (tmp_path / f".state.{os.getpid()}.partial").symlink_to(elsewhere := tmp_path / "elsewhere")
    write(tmp_path / "state")
    assert not elsewhere.exists()


def test_the_name_may_be_as_long_as_any(tmp_path):
    write(tmp_path / ("a" * 255))


def test_a_loop_of_links_is_refused(tmp_path):
    (path := tmp_path / "loop").symlink_to(path)
    with pytest.raises(LayerlineError, match=r"cannot write .*symbolic links"):
        check_writable(path)


def test_a_failure_leaves_the_old_file_and_no_other(tmp_path):
    (path := tmp_path / "state").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])
