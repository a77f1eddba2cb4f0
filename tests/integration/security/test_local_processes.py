"""The processes of `layerline serve` answer nobody but it and each other."""

import psutil

from layerline.rpc.certificate_authority import issue
from support.processes import serving
from support.streams import four_streams, text_of
from support.tls import fetched, outcome


def test_another_local_process_gets_nothing_from_the_children_or_the_source(tiny_model):
    with serving(tiny_model, "--shards", 2, cold=True) as server:
        assert all(map(text_of, four_streams(server, tokens=4)))
        addresses = [shard["address"] for shard in server.cluster()["shards"]]
        assert len(addresses) == 2
        for address in addresses:
            assert outcome(address, "shard", None) == "UNAVAILABLE"
            assert outcome(address, "shard", issue("local")["coordinator"].files()) == "UNAVAILABLE"
        parent = psutil.Process(server.process.pid)
        ports = {c.laddr.port for c in parent.net_connections() if c.status == psutil.CONN_LISTEN}
        (source,) = ports - {int(server.url.rpartition(":")[2])}
        assert fetched(f"http://127.0.0.1:{source}/status", None) is None
        assert f":{source}/" not in server.get("/v1/cluster").text
        for process in (parent, *parent.children(recursive=True)):
            assert "PRIVATE KEY" not in str([process.cmdline(), process.environ()])
