"""The committed gRPC code matches the proto file."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[4]


def test_the_generated_code_is_that_of_the_proto_file(tmp_path):
    subprocess.run(
        [sys.executable, ROOT / "scripts/generate_proto.py", tmp_path], check=True, capture_output=True
    )
    fresh = list((tmp_path / "layerline/protocol/proto").iterdir())
    assert len(fresh) == 4
    for file in fresh:
        assert file.read_text() == (ROOT / "core/layerline/protocol/proto" / file.name).read_text(), (
            "run `make generate`"
        )
