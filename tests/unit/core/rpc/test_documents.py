import subprocess
import sys
from pathlib import Path

import pytest

from layerline.errors import LayerlineError
from layerline.protocol.coordinator_state import Successor
from layerline.protocol.proto.layerline_pb2 import Document
from layerline.rpc.documents import PROTOCOL, unpack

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


@pytest.mark.parametrize("distance", [-1, 0, 1])
def test_a_neighbouring_release_is_understood_whatever_it_adds(distance):
    document = Document(json='{"address": "a:1", "later": [1]}', protocol=PROTOCOL + distance)
    assert unpack(Successor, document) == Successor(address="a:1")


def test_a_release_further_away_is_refused_by_its_number():
    with pytest.raises(LayerlineError, match=f"protocol {PROTOCOL + 2} .* one release at a time") as error:
        unpack(Successor, Document(json='{"address": "a:1"}', protocol=PROTOCOL + 2))
    assert error.value.reason == "IncompatiblePeer"
