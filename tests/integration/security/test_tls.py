"""Mutual TLS between real processes. In Kubernetes: tests/e2e/test_security.py."""

import json
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
import trustme

from layerline.protocol.proto.layerline_pb2_grpc import ShardStub
from layerline.record import Record
from layerline.rpc.certificate_authority import issue
from layerline.rpc.documents import pack
from support.processes import (
    assert_refused,
    eventually,
    free_port,
    layerline,
    serving,
    shard_processes,
    started,
)
from support.streams import four_streams, text_of
from support.tls import (
    assert_admits_only,
    channel_to,
    client_context,
    files_in,
    methods,
    outcome,
    write_files,
)

FOREIGN = issue("other")["coordinator"].files()


@pytest.fixture(scope="module")
def issued(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    assert layerline("certificates", folder).returncode == 0
    return folder


@pytest.fixture(scope="module")
def shards(issued):
    with shard_processes(2, "--tls-dir", issued / "shard", "--log-format", "json") as pairs:
        yield pairs


def cluster_file(folder, shards, tls_dir=None):
    lines = [f'tls_dir = "{tls_dir}"' if tls_dir else "", "timeouts.connect_seconds = 1"]
    lines += [f'[[shards]]\nname = "s{i}"\naddress = "{address}"' for i, (_, address) in enumerate(shards)]
    (folder / "cluster.toml").write_text("\n".join(lines))
    return folder / "cluster.toml"


def test_openssl_accepts_the_certificates_and_a_second_run_overwrites_nothing(issued):
    before = files_in(issued / "shard")
    command = ["openssl", "verify", "-verify_hostname", "shard", "-CAfile", issued / "coordinator/ca.crt"]
    results = [subprocess.run([*command, issued / role / "tls.crt"]) for role in ("shard", "coordinator")]
    assert [result.returncode == 0 for result in results] == [True, False]
    assert (issued / "shard/tls.key").stat().st_mode & 0o077 == 0
    assert_refused(layerline("certificates", issued), "already")
    assert files_in(issued / "shard") == before


def test_a_shard_admits_its_own_cluster_and_takes_no_order_from_a_shard(issued, shards):
    _, address = shards[0]
    assert_admits_only(address, "shard", files_in(issued / "coordinator"), FOREIGN)
    as_shard = files_in(issued / "shard")
    allowed = {
        method.rpartition("/")[2]
        for method in methods("Shard") + methods("Tensors")
        if outcome(address, "shard", as_shard, method, b"") != "PERMISSION_DENIED"
    }
    assert allowed == {"Forward", "Echo", "ReadPages", "Read"}
    # Nor can it pass for a coordinator.
    assert outcome(address, "coordinator", files_in(issued / "coordinator")) == "UNAVAILABLE"


def test_an_open_connection_is_worth_nothing_once_its_authority_is_withdrawn(issued, shards):
    root, own = trustme.CA(), files_in(issued / "shard")
    # By way of an intermediate, as a company's own certificates often are.
    leaf = root.create_child_ca().issue_cert("coordinator", common_name="coordinator")
    chain = "".join(pem.bytes().decode() for pem in leaf.cert_chain_pems)
    thief = own | {"tls.crt": chain, "tls.key": leaf.private_key_pem.bytes().decode()}
    with channel_to(shards[0][1], "shard", thief) as channel:
        try:
            write_files(issued / "shard", {"ca.crt": own["ca.crt"] + root.cert_pem.bytes().decode()})
            assert ShardStub(channel).Describe(pack(Record())).json
        finally:
            write_files(issued / "shard", own)
        with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
            ShardStub(channel).Describe(pack(Record()))


def test_a_coordinator_admits_its_own_cluster_and_no_shard(issued):
    port = free_port()
    with started(
        "coordinator", "--port", 0, "--control-port", port, "--tls-dir", issued / "coordinator"
    ) as it:
        eventually(lambda: "listening on" in it.log())
        address, as_shard = f"127.0.0.1:{port}", files_in(issued / "shard")
        assert_admits_only(address, "coordinator", files_in(issued / "coordinator"), FOREIGN)
        outcomes = {outcome(address, "coordinator", as_shard, name, b"") for name in methods("Coordinator")}
        assert outcomes == {"PERMISSION_DENIED"}


def test_serve_without_certificates_is_told_of_them(tiny_model, shards, tmp_path):
    result = layerline("run", tiny_model, "--distributed", cluster_file(tmp_path, shards), "-p", "a")
    assert_refused(result, "no answer from s0", "tls_dir")


def test_a_rotation_in_mid_stream_redials_and_changes_no_token(tiny_model, issued, shards, tmp_path):
    live = {"shard": issued / "shard", "coordinator": tmp_path / "own"}
    shutil.copytree(issued / "coordinator", live["coordinator"])
    old = {role: files_in(folder) for role, folder in live.items()}
    new = {role: issued.files() for role, issued in issue("new").items()}
    both = {"ca.crt": old["shard"]["ca.crt"] + new["shard"]["ca.crt"]}

    def install(files_of):
        for role, folder in live.items():
            for name, text in files_of(role).items():
                (folder / name).write_text(text)

    def between_shards():
        connections = psutil.Process(shards[0][0].pid).net_connections()
        return {c.laddr.port for c in connections if c.raddr and shards[1][1].endswith(f":{c.raddr.port}")}

    def rotate(files_of):
        before = between_shards()
        install(files_of)
        eventually(lambda: between_shards() - before)

    try:
        with serving(tiny_model, "--distributed", cluster_file(tmp_path, shards, "own")) as server:
            quiet, first_links = list(map(text_of, four_streams(server, tokens=150))), between_shards()
            for files_of in (lambda role: old[role] | both, lambda role: new[role] | both, new.get):
                answers = streams_across(server, lambda files_of=files_of: rotate(files_of))
                assert all(answer == quiet for answer in answers)
            counters = server.cluster()["counters"]
            assert (counters["recoveries"], counters["moves"], counters["recomputed_tokens"]) == (0, 0, 0)
            assert first_links and eventually(lambda: not first_links & between_shards())
            assert_admits_only(shards[0][1], "shard", new["coordinator"], old["coordinator"])
            listening = {
                c.laddr.port for c in psutil.Process(server.process.pid).net_connections() if not c.raddr
            }
            (source,) = listening - {int(server.url.rpartition(":")[2])}
            with socket.create_connection(("127.0.0.1", source)) as line:
                client_context(new["shard"]).wrap_socket(line).close()
            (live["shard"] / "tls.key").write_text(old["shard"]["tls.key"])  # as in the middle of a copy
            assert outcome(shards[0][1], "shard", new["coordinator"]) == "OK"
    finally:
        install(old.get)
    lines = [json.loads(line) for line in shards[0][0].log().splitlines()]
    assert any(line["level"] == "warning" and "is unusable" in line["message"] for line in lines)


def streams_across(server, change):
    """Four streams, again and again until the change is through."""
    with ThreadPoolExecutor(1) as pool:
        changing, answers = None, []
        while not (changing and changing.done()):
            changing = changing or pool.submit(change)
            answers.append(list(map(text_of, four_streams(server, tokens=150))))
        changing.result()
    return answers


@pytest.mark.parametrize("part", [["shard"], ["coordinator"], ["source", "model.gguf"]])
def test_a_part_does_not_face_the_network_unprotected_unless_told(part, tmp_path):
    assert_refused(layerline(*part, "--host", "0.0.0.0"), "--tls-dir", "--plaintext")
    assert_refused(layerline(*part, "--plaintext", "--tls-dir", tmp_path), "not both")
    assert_refused(layerline(*part, "--tls-dir", tmp_path), "ca.crt")


def test_plaintext_lets_it_try_any_address():
    assert_refused(layerline("coordinator", "--host", "192.0.2.1", "--plaintext"), "cannot listen")
