"""Key files are read correctly with the comments and backups that people and their editors leave."""

import hashlib

import pytest

from layerline.errors import LayerlineError
from layerline.key_files import KeyOverrides
from layerline_coordinator.api.keys import Keys


def outcome(keys, key, path="/v1/models"):
    """Returns the reason for which a request with this key is refused, or "LetIn"."""
    headers = [] if key is None else [(b"authorization", f"Bearer {key}".encode())]
    try:
        keys.check({"type": "http", "method": "GET", "path": path, "headers": headers})
    except LayerlineError as error:
        return error.reason
    return "LetIn"


@pytest.mark.parametrize("comment", ["#", "# the team's keys", "#revoked", "; revoked", "// revoked", "//"])
def test_a_comment_is_no_key(tmp_path, comment):
    (tmp_path / "keys").write_text(f"{comment}\n  {comment}\none\ntwo\t{comment}\n//8A+b/c==\nin#side\n")
    keys = Keys(tmp_path / "keys")
    assert {outcome(keys, key) for key in ("one", "two", "//8A+b/c==", "in#side")} == {"LetIn"}
    assert {outcome(keys, key) for key in (comment, "revoked", "in", "")} == {"Unauthorized"}


def test_a_file_of_comments_lets_nobody_in(tmp_path):
    (tmp_path / "keys").write_text("# add keys here\n")
    assert outcome(Keys(tmp_path / "keys"), "# add keys here") == "NoKey"


def test_backups_in_a_folder_hold_no_keys(tmp_path):
    backups = [
        *("keys~", "#keys#", ".keys.swp", "keys.~1~", "keys.bak", "keys.BAK", "keys.bak2", "keys.old"),
        *("keys.orig", "keys.save", "keys.save.1", "keys.swp", "keys.tmp", "keys.bak-2026-01-31"),
        *("keys.dpkg-old", "keys.rpmsave", "keys copy.txt", "keys - Copy (2).txt", "keys (copy)"),
    ]
    current = ["keys", "ci.txt", "backup", "backup-job", "old", "copy", "team.copywriters", "team.older"]
    for index, name in enumerate(backups + current):
        (tmp_path / name).write_text(f"key-{index}")
    (tmp_path / "lost+found").mkdir()
    keys = Keys(tmp_path)
    let_in = [
        name for index, name in enumerate(backups + current) if outcome(keys, f"key-{index}") == "LetIn"
    ]
    assert let_in == current


def test_a_backup_counts_if_it_is_named_itself(tmp_path):
    (tmp_path / "keys.old").write_text("one")
    assert outcome(Keys(tmp_path / "keys.old"), "one") == "LetIn"


def test_overrides_replace_only_the_kinds_that_they_list(tmp_path):
    (tmp_path / "api").write_text("old")
    (tmp_path / "state").write_text("states")
    keys = Keys(tmp_path / "api", tmp_path / "state")
    keys.override(KeyOverrides(digests={"api": {hashlib.sha256(b"new").hexdigest()}}))
    assert [outcome(keys, key) for key in ("new", "old", None)] == ["LetIn", "Unauthorized", "Unauthorized"]
    assert outcome(keys, "states", "/v1/state/export") == "LetIn"
    keys.override(KeyOverrides(digests={"api": set(), "state": None}))
    assert [outcome(keys, key) for key in ("old", None)] == ["NoKey", "NoKey"]
    assert outcome(keys, "states", "/v1/state/export") == "NotFound"


def test_a_state_route_acts_for_the_caller_whose_key_it_is_given(tmp_path):
    def client(path, **headers):
        named = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
        return keys.check({"type": "http", "method": "POST", "path": path, "headers": named})

    (tmp_path / "api").write_text("one\ntwo")
    (tmp_path / "state").write_text("states")
    keys = Keys(tmp_path / "api", tmp_path / "state")
    one, two = (client("/generate", authorization=f"Bearer {key}") for key in ("one", "two"))
    assert len({one, two, client("/v1/state/import", authorization="Bearer states")}) == 3
    assert client("/v1/state/import", authorization="Bearer states", x_api_key="two") == two
    for wrong in ({"authorization": "Bearer states", "x_api_key": "three"}, {"x_api_key": "two"}):
        with pytest.raises(LayerlineError, match="this route needs"):
            client("/v1/state/import", **wrong)
