"""The header that `layerline plan` works out from the tables of safetensors is that of the conversion."""

from dataclasses import replace

import pytest

from layerline.convert.conversion import convert, write_hollow
from layerline.convert.safetensors_reader import outline_checkpoint
from layerline.sources.disk.local_file import read_file_header
from support.checkpoints import CASES, NEWER_CASES, save_case
from support.runtime import architecture_of

# A checkpoint has these in tensors, which a plan does not read.
UNREAD = [f"qwen4exp.ple.{key}" for key in ("layer_multipliers", "head_offsets", "head_vocab_sizes")]


def table_of(path):
    with path.open("rb") as file:
        return path.name, file.read(int.from_bytes(file.read(8), "little"))


def header_of(path):
    header = read_file_header(path, vocabulary=True)
    lengths = {key: len(header.metadata[key]) for key in UNREAD if key in header.metadata}
    return replace(header, metadata=header.metadata | lengths)


def table_bytes(path):
    model = architecture_of(path)
    return [table.disk_bytes for table in model.disk_tables(range(model.layers))]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("deepseek-v3", "qwen4exp") else pytest.mark.long)
        for name in CASES | NEWER_CASES
    ],
)
def test_it_has_the_same_header_and_size(name, tmp_path):
    folder, real, hollow = (
        save_case(tmp_path / "checkpoint", name),
        tmp_path / "real.gguf",
        tmp_path / "m.gguf",
    )
    convert(folder, real, "Q4_0", name="m")
    checkpoint = outline_checkpoint([table_of(path) for path in folder.glob("*.safetensors")])
    for path in folder.glob("*.safetensors"):
        path.unlink()
    write_hollow(folder, checkpoint, hollow, "Q4_0")
    assert header_of(hollow) == header_of(real)
    assert table_bytes(hollow) == pytest.approx(table_bytes(real), rel=0.05)  # Tables end in unused rows.
    assert hollow.stat().st_size == real.stat().st_size
