"""Quantities, both as Kubernetes reads them and as users type amounts of memory."""

import pytest
from kubernetes.utils import parse_quantity

from layerline.errors import LayerlineError
from layerline.quantity import parse_bytes, quantity_value


@pytest.mark.parametrize(
    "quantity", [512, "1.5Gi", ".5Ti", "4G", "2k", "1e9", "12E-1", "1E", "2Ei", "107374182400m", "5.", "250u"]
)
def test_a_quantity_is_read_as_the_kubernetes_client_reads_it(quantity):
    assert quantity_value(quantity) == parse_quantity(quantity)


def test_amounts_of_memory():
    amounts = {"4Gi": 4 << 30, "4GiB": 4 << 30, "4G": 4 * 10**9, "4 GB": 4 * 10**9, "1.5Mi": 3 << 19}
    amounts |= {"512k": 512_000, "129e6": 129 * 10**6, 1024: 1024}
    assert {typed: parse_bytes(typed) for typed in amounts} == amounts
    for wrong in ("", "4gb", "-1Gi", "Gi", "1,5Gi", "512m"):
        with pytest.raises(LayerlineError, match="not an amount of memory"):
            parse_bytes(wrong)
