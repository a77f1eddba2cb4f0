"""Reading cluster.toml."""

from pathlib import Path

import pytest

from layerline.errors import LayerlineError
from layerline.protocol.directive import Timeouts
from layerline.protocol.plan import LayerRange
from layerline_cli.local.config import read_config

EXAMPLE = Path(__file__).parents[4] / "examples/cluster.toml"


def test_the_example_spells_out_the_defaults():
    config = read_config(None, EXAMPLE)
    assert (config.model, config.spares) == ("hf://HuggingFaceTB/SmolLM2-135M-Instruct", 0)
    assert (config.timeouts, config.connect_seconds) == (Timeouts(), 30)
    assert [(m.name, m.pin) for m in config.remote] == [
        ("first", LayerRange(start=0, end=12)),
        ("second", None),
    ]


@pytest.mark.parametrize("encoding,newline", [("utf-8-sig", "\r\n"), ("utf-8", "\r\n"), ("utf-8", "\r")])
def test_it_reads_the_same_however_an_editor_saved_it(tmp_path, encoding, newline):
    (tmp_path / "c.toml").write_text(EXAMPLE.read_text(), encoding=encoding, newline=newline)
    assert read_config(None, tmp_path / "c.toml") == read_config(None, EXAMPLE)


@pytest.mark.parametrize(
    "content,message",
    [
        (EXAMPLE.read_text().encode("utf-16"), "save it as UTF-8"),
        (b"#" * (1 << 21), "limit of 1 MiB"),
        (b"a = " + b"[" * 10_000, "not valid TOML"),
        (EXAMPLE.read_bytes().replace(b"layer_end = 12", b""), "first needs both layer_start and layer_end"),
        (EXAMPLE.read_bytes().replace(b"spares = 0", b"spares = 2"), "leave none"),
        ("\nspares =\xa00".encode(), r"line 2 is 'spares =\\xa00'"),
        (b"```toml\n" + EXAMPLE.read_bytes(), "line 1 is '```toml'"),
        (b"", "shards: missing key"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_its_cause(tmp_path, content, message):
    (tmp_path / "c.toml").write_bytes(content)
    with pytest.raises(LayerlineError, match=message):
        read_config(None, tmp_path / "c.toml")
