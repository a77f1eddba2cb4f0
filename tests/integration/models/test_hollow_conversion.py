"""The header that `layerline plan` works out from the tables of safetensors is that of the conversion."""

import pytest

from layerline.convert.conversion import convert, write_hollow
from layerline.convert.safetensors_reader import outline_checkpoint
from layerline.sources.disk.local_file import read_file_header
from support.checkpoints import CASES, NEWER_CASES, save_case


def table_of(path):
    with path.open("rb") as file:
        return path.name, file.read(int.from_bytes(file.read(8), "little"))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "deepseek-v3" else pytest.mark.long)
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
    assert read_file_header(hollow, vocabulary=True) == read_file_header(real, vocabulary=True)
    assert hollow.stat().st_size == real.stat().st_size
