"""Against SeaweedFS, which checks signatures as S3 does."""

import pytest

from layerline.errors import LayerlineError
from layerline.sources.model_reader import read_supplied
from layerline.sources.options import SourceOptions
from layerline.sources.origins.s3 import find_in_bucket
from layerline.sources.uri import parse_uri
from support.origins import S3_KEY, S3_SECRET, offered, read, secret


@pytest.fixture
def keys(tmp_path):
    return secret(tmp_path / "secret", AWS_ACCESS_KEY_ID=S3_KEY, AWS_SECRET_ACCESS_KEY=S3_SECRET)


def refusal(uri, endpoint, **options):
    with pytest.raises(LayerlineError) as raised, offered(uri, endpoint=endpoint, **options):
        pass
    assert "hush" not in str(raised.value) and S3_KEY not in str(raised.value)
    return f"{raised.value.reason}: {raised.value}"


@pytest.mark.parametrize("kept_in", ["secret", "variables", "profile"])
def test_a_private_bucket_is_read_with_keys(s3, parts, joined, keys, kept_in, tmp_path, monkeypatch):
    for part in parts:
        s3.put_object(Bucket="private", Key=f"a b+é%/{part.name}", Body=part.read_bytes())
    s3.put_object(Bucket="private", Key="t.jinja", Body=b"template")
    options = {"supplied": {"chat_template": "s3://private/t.jinja"}}
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.meta.endpoint_url)
    if kept_in == "secret":
        options |= {"credentials": keys, "region": "eu-west-1"}
    elif kept_in == "variables":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", S3_KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", S3_SECRET)
    else:
        profile = f"[default]\naws_access_key_id = {S3_KEY}\naws_secret_access_key = {S3_SECRET}\n"
        (tmp_path / "AWS_SHARED_CREDENTIALS_FILE").write_text(profile)
    with offered(f"s3://private/a b+é%/{parts[0].name}", **options) as location:
        assert read(location) == joined and read_supplied(location) == {"chat_template": b"template"}
        assert "hush" not in location.model_dump_json() and S3_KEY not in location.model_dump_json()


def test_a_folder_means_its_one_model_whatever_lies_beside_it(s3, parts, joined, other, companions, keys):
    files = companions | {f"a+b {part.name}": part.read_bytes() for part in parts} | {"deeper/n.gguf": other}
    for name, data in files.items():
        s3.put_object(Bucket="private", Key=f"c d+é/{name}", Body=data)
    uri, endpoint = "s3://private/c d+é/", s3.meta.endpoint_url
    with offered(uri, endpoint=endpoint, credentials=keys) as location:
        assert (location.name, read(location)) == ("c d+é", joined)
    s3.put_object(Bucket="private", Key="c d+é/n.gguf", Body=other)
    assert refusal(uri, endpoint, credentials=keys).startswith("AmbiguousModel")
    assert "has no GGUF" in refusal("s3://private/empty/", endpoint, credentials=keys)
    assert "it needs credentials" in refusal(uri, endpoint)


@pytest.mark.parametrize(
    ("body", "phrase"),
    [(b"<html", "sent no listing"), (b"<R><IsTruncated>true</IsTruncated></R>", "too many objects")],
)
def test_a_listing_that_is_damaged_or_cut_short_is_refused(web, body, phrase):
    web.intercept = lambda handler: handler.answer(200, body)
    assert phrase in refusal("s3://bucket/", web.url)


def test_a_public_object_is_read_directly_and_a_new_version_is_noticed(s3, whole, other):
    s3.put_object(Bucket="public", Key="m.gguf", Body=whole)
    with offered("s3://public/m.gguf", endpoint=s3.meta.endpoint_url) as location:
        pass
    assert read(location) == whole
    s3.put_object(Bucket="public", Key="m.gguf", Body=other)
    with pytest.raises(LayerlineError, match="has changed"):
        read(location, 100_000, 10)


def test_a_renewed_secret_is_used_without_a_restart(s3, whole, keys):
    s3.put_object(Bucket="private", Key="m.gguf", Body=whole)
    endpoint = s3.meta.endpoint_url
    assert "AccessDenied: it needs credentials" in refusal("s3://private/m.gguf", endpoint)
    assert "ModelNotFound: x.gguf at" in refusal("s3://private/x.gguf", endpoint, credentials=keys)
    assert "lacks AWS_ACCESS_KEY_ID" in refusal("s3://private/m.gguf", endpoint, credentials=keys / "absent")
    with offered("s3://private/m.gguf", endpoint=endpoint, credentials=keys) as location:
        secret(keys, AWS_SECRET_ACCESS_KEY="hush-wrong")
        with pytest.raises(LayerlineError, match="SignatureDoesNotMatch"):
            read(location)
        secret(keys, AWS_SECRET_ACCESS_KEY=S3_SECRET)
        assert read(location) == whole


def test_a_redirect_gets_no_key_and_a_wrong_region_is_named(web, keys, whole):
    def redirect(handler):
        elsewhere = f"http://localhost:{web.server_port}/m.gguf"
        return handler.path == "/bucket/m.gguf" and handler.answer(307, Location=elsewhere)

    web.intercept, keys = redirect, secret(keys, AWS_SESSION_TOKEN="hush-session")
    with offered("s3://bucket/m.gguf", endpoint=web.url, credentials=keys, region="eu-west-1") as location:
        assert read(location) == whole
    for request in web.requests:
        signed = request.path == "/bucket/m.gguf"
        assert ("hush-session" in repr(request), "/eu-west-1/s3/" in repr(request)) == (signed, signed)
    web.intercept = lambda handler: handler.answer(301, x_amz_bucket_region="ap-south-1")
    assert "the bucket is in ap-south-1" in refusal("s3://bucket/m.gguf", web.url)
    assert "without a password" in refusal("s3://bucket/m.gguf", web.url.replace("//", "//me:hush@"))


def test_amazon_is_addressed_in_the_buckets_region(monkeypatch):
    monkeypatch.setattr(
        "layerline.sources.origins.s3.open_remote", lambda name, url, access: url
    )  # nothing is sent
    found = find_in_bucket(parse_uri("s3://models/m.gguf"), SourceOptions(region="eu-west-1"))
    assert found.files == ["https://models.s3.eu-west-1.amazonaws.com/m.gguf"]
