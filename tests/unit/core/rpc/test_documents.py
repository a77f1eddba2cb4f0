"""Documents from a neighbouring release are read, and those from any other are refused."""

import pytest

from layerline.errors import LayerlineError
from layerline.protocol.coordinator_state import Successor
from layerline.protocol.proto.layerline_pb2 import Document
from layerline.rpc.documents import PROTOCOL, unpack


@pytest.mark.parametrize("distance", [-1, 0, 1])
def test_a_neighbouring_release_is_understood_whatever_it_adds(distance):
    document = Document(json='{"address": "a:1", "later": [1]}', protocol=PROTOCOL + distance)
    assert unpack(Successor, document) == Successor(address="a:1")


def test_a_release_further_away_is_refused_by_its_number():
    with pytest.raises(LayerlineError, match=f"protocol {PROTOCOL + 2} .* one release at a time") as error:
        unpack(Successor, Document(json='{"address": "a:1"}', protocol=PROTOCOL + 2))
    assert error.value.reason == "IncompatiblePeer"
