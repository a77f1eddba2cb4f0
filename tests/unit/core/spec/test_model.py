"""`spec.model`, and the source pod that it becomes."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.main import get_command

from layerline.errors import LayerlineError
from layerline.sources.uri import parse_file_uri, parse_uri
from layerline.spec.cluster import parse_spec
from layerline.spec.model import Model, SuppliedFile
from layerline_cli.app import app
from layerline_operator.kube.cluster_ref import fingerprint
from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.manifests.source_pod import model_identity, source_body
from support.fake_kube import CLUSTER

DIGEST = "sha256:" + "a" * 64
SECRET = {"name": "keys"}


def model(**fields):
    return parse_spec({"model": fields, "shards": [{"name": "a"}]}).model


def rules_of(section):
    rules = section.model_fields["uri"].json_schema_extra["x-kubernetes-validations"]
    return [re.fullmatch(r"(!?)self\.matches\(r'([^']*)'\)", rule["rule"]).groups() for rule in rules]


def admitted(section, uri):
    return all(bool(re.search(pattern, uri)) != bool(negated) for negated, pattern in rules_of(section))


@pytest.mark.parametrize(
    ("uri", "valid"),
    [
        ("hf://org/repo", True),
        ("hf://org/repo:Q4_0@refs/pr/1", True),
        ("hf://org/repo/folder/a b.gguf@main", True),
        ("pvc://my.claim/folder/a..b.gguf", True),
        ("s3://bucket/a b/c.gguf", True),
        ("https://host/a@b/c.gguf", True),
        ("http://[::1]:65535/c", True),
        (f"oci://host:5000/a/b:v1@{DIGEST}#c.gguf", True),
        ("hf://org", False),
        ("hf://org/repo/file.bin", False),
        ("hf://org/repo@..", False),
        ("pvc://claim", False),
        ("pvc://Claim/a.gguf", False),
        ("pvc://claim/../a.gguf", False),
        ("pvc://claim/a.gguf\n", False),
        ("s3://bucket/", True),
        ("s3://bucket", False),
        ("s3://key:hush@bucket/a.gguf", False),
        ("https://me:hush@host/a.gguf", False),
        ("https://host/a.gguf?hush", False),
        ("https://host:65536/a.gguf", False),
        ("oci://host", False),
        ("/a.gguf", False),
    ],
)
def test_the_api_server_and_the_operator_agree_on_a_uri(uri, valid):
    assert admitted(Model, uri) is valid
    if valid:
        parse_uri(model(uri=uri).uri)
    else:
        with pytest.raises(LayerlineError, match=r"spec\.model\.uri: must") as refusal:
            model(uri=uri)
        assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(("section", "parse"), [(Model, parse_uri), (SuppliedFile, parse_file_uri)])
@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    start=st.sampled_from(["hf://a/b", "pvc://a/", "s3://a/", "http://a/", "https://", "oci://a/b"]),
    pieces=st.lists(st.sampled_from([*"a/.:@#?% 1é\n[]", "..", ".gguf", DIGEST]), max_size=6),
)
def test_whatever_is_admitted_can_be_read(section, parse, start, pieces):
    """A URI that the API server admits and the operator cannot parse would halt a resource that serves."""
    uri = start + "".join(pieces)
    if admitted(section, uri):
        parse(section(uri=uri).uri)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"endpoint": "https://mirror"}, "endpoint applies only to an hf:// or s3:// or oci:// model"),
        ({"region": "eu-west-1"}, "region applies only to an s3:// model"),
        ({"credentialsSecretRef": SECRET}, "credentialsSecretRef applies only"),
        ({"tokenSecretRef": SECRET | {"key": "k"}}, "tokenSecretRef applies only"),
        ({"uri": "hf://a/b", "endpoint": "https://me:hush@mirror"}, "spec.model.endpoint: "),
        ({"digest": "a" * 64}, "spec.model.digest: "),
        ({"tokenizer": {"uri": "hf://a/b"}}, "hf://ORG/REPO/FILE"),
        ({"draft": {"uri": "https://me:hush@host/a.gguf"}}, "spec.model.draft.uri: "),
        ({"chatTemplate": {}}, "either uri or text"),
        ({"chatTemplate": {"uri": "pvc://a/b", "text": "c"}}, "either uri or text"),
    ],
)
def test_a_field_that_would_do_nothing_is_refused(fields, message):
    with pytest.raises(LayerlineError, match=re.escape(message)) as refusal:
        model(**{"uri": "pvc://claim/a.gguf"} | fields)
    assert "hush" not in str(refusal.value)


def test_the_identity_follows_the_bytes_and_not_the_credentials():
    uri = "s3://bucket/a.gguf"
    changes = [
        {},
        {"digest": DIGEST},
        {"region": "eu"},
        {"endpoint": "http://minio"},
        {"tokenizer": {"uri": uri}},
        {"tokenizerConfig": {"uri": uri}},
        {"chatTemplate": {"uri": uri}},
        {"chatTemplate": {"text": uri}},
        {"draft": {"uri": uri}},
        {"draft": {"uri": uri, "digest": DIGEST}},
    ]
    assert len({model_identity(model(uri=uri, **change)) for change in changes}) == len(changes)
    assert model_identity(model(uri=uri, credentialsSecretRef=SECRET)) == fingerprint([uri, None])


def test_the_source_command_takes_all_that_its_pod_is_given():
    wanted = model(
        uri="s3://bucket/a.gguf",
        digest=DIGEST,
        endpoint="http://minio:9000",
        region="eu",
        credentialsSecretRef=SECRET,
        tokenizer={"uri": "pvc://one/tokenizer.json"},
        tokenizerConfig={"uri": "pvc://two/config.json"},
        chatTemplate={"text": "--host\n$(HF_TOKEN)"},
        draft={"uri": "pvc://three/draft.gguf", "digest": DIGEST},
        source={"resources": {"limits": {"ephemeral-storage": "9Gi"}}},
    )
    spec = source_body(CLUSTER, wanted, "pin", OperatorConfig("operator", "shard"))["spec"]
    (container,) = spec["containers"]
    role, *arguments = container["args"]
    flags = get_command(app).commands[role].make_context(role, arguments).params
    assert {name: str(value) for name, value in flags.items() if value} == {
        "uri": "s3://bucket/a.gguf",
        "host": "0.0.0.0",
        "log_format": "text",
        "port": "7003",
        "tls_dir": "/layerline-tls",
        "pinned": "pin",
        "digest": DIGEST,
        "endpoint": "http://minio:9000",
        "region": "eu",
        "credentials": "/credentials",
        "claim_root": "/claims",
        "tokenizer": "pvc://one/tokenizer.json",
        "tokenizer_config": "pvc://two/config.json",
        "chat_template_text": "--host\n$$(HF_TOKEN)",
        "draft_model": "pvc://three/draft.gguf",
        "draft_digest": DIGEST,
        "disk_limit": "9Gi",
        "disk_keep_free": "16",
    }
    volumes = {volume["name"]: volume for volume in spec["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert mounted["/credentials"]["secret"]["secretName"] == "keys"
    for claim in ("one", "two", "three"):
        assert mounted[f"/claims/{claim}"]["persistentVolumeClaim"] == {"claimName": claim, "readOnly": True}


def test_a_source_on_a_claim_leaves_no_margin_for_the_kubelet():
    volumes = [{"name": "cache", "persistentVolumeClaim": {"claimName": "big"}}]
    on_claim = model(uri="hf://a/b", source={"podTemplate": {"spec": {"volumes": volumes}}})
    assert "keep-free" not in str(source_body(CLUSTER, on_claim, None, OperatorConfig("operator", "shard")))
