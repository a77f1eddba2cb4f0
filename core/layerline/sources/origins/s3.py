"""Finds a model in an S3 bucket.

botocore finds the endpoint and the keys, and signs requests. The object is then read like any URL.
"""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote_plus
from xml.etree import ElementTree

import botocore.session
from botocore import UNSIGNED
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ClientError
from urllib3 import BaseHTTPResponse as Response

from layerline.errors import SOURCE_UNAVAILABLE, LayerlineError
from layerline.sources.concurrency import map_concurrently
from layerline.sources.http_client.credentials import forbidden, missing_credentials, read_line
from layerline.sources.http_client.remote_file import open_remote, with_retries
from layerline.sources.http_client.transport import Access, get_document
from layerline.sources.options import SourceOptions, check_endpoint
from layerline.sources.origins.found_files import FoundFiles, only_model
from layerline.sources.origins.other_quantizations import Quantization, in_nearby_folders
from layerline.sources.split_gguf import part_names
from layerline.sources.uri import REGION_PATTERN, S3Object

_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_MAX_LISTING_BYTES = 8 << 20
_ERROR_CODE = re.compile(rb"<Code>([A-Za-z]{1,40})</Code>")

logging.getLogger("botocore").setLevel(logging.ERROR)  # It logs what it signs.


class _S3Access(Access):
    """Signs each request with the keys in a folder, or with those that botocore has found."""

    def __init__(self, region: str, folder: Path | None, ambient: Credentials | None) -> None:
        self._region = region
        self._folder = folder
        self._ambient = ambient

    @property
    def public(self) -> bool:
        return not (self._folder or self._ambient)

    def headers(self, url: str) -> Mapping[str, str]:
        if self.public:
            return {}
        request = AWSRequest("GET", url)
        with _aws_errors():
            S3SigV4Auth(self._keys(), "s3", self._region).add_auth(request)
        headers = dict(request.headers.items())
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise forbidden("the S3 access key or session token is not one line of ASCII text")
        return headers

    def _keys(self) -> Credentials:
        if self._ambient:
            # A role's keys may be renewed between two reads, so they are taken all at once.
            now = self._ambient.get_frozen_credentials()
            return Credentials(now.access_key or "", now.secret_key or "", now.token)
        key, secret, token = (read_line(self._folder, name) for name in _KEYS)
        if not (key and secret):
            raise missing_credentials(" and ".join(_KEYS[:2]))
        return Credentials(key, secret, token or None)

    def renew(self, refusal: Response) -> bool:
        region = refusal.headers.get("x-amz-bucket-region", "")
        if refusal.status in (301, 400) and region != self._region and re.fullmatch(REGION_PATTERN, region):
            raise LayerlineError("InvalidSpec", f"the bucket is in {region}; give that as the region")
        # Only the code is shown, because the rest of the response may quote the keys.
        if refusal.status in (400, 403) and (code := _ERROR_CODE.search(refusal.read(4096))):
            advice = "it needs credentials" if self.public else "check the name, region and credentials"
            raise forbidden(f"the S3 server answered {code[1].decode()}: {advice}")
        return False


@dataclass(frozen=True)
class _Bucket:
    """Makes the URLs of one bucket, and lists its folders."""

    name: str
    client: Any
    access: Access

    def url_of(self, operation: str, **parameters: str) -> str:
        with _aws_errors():
            return str(self.client.generate_presigned_url(operation, {"Bucket": self.name, **parameters}))

    def list_folder(self, prefix: str) -> tuple[dict[str, int], list[str]]:
        """Returns the sizes of a folder's files by name, and the names of its folders."""
        url = self.url_of("list_objects_v2", Prefix=prefix, Delimiter="/", EncodingType="url")
        try:
            found = ElementTree.fromstring(
                with_retries(lambda: get_document(url, {}, self.access, _MAX_LISTING_BYTES))
            )
            sizes = {
                entry.findtext("{*}Key", ""): int(entry.findtext("{*}Size") or 0)
                for entry in found.iterfind("{*}Contents")
            }
        except (ElementTree.ParseError, ValueError, LookupError):
            raise LayerlineError(
                SOURCE_UNAVAILABLE, "the S3 server sent no listing; check the endpoint"
            ) from None
        if found.findtext("{*}IsTruncated") == "true":
            raise LayerlineError(
                "AmbiguousModel", "the folder has too many objects to choose from; name the file"
            )
        decode = unquote_plus if found.findtext("{*}EncodingType") == "url" else str
        folders = [decode(entry.text or "") for entry in found.iterfind("{*}CommonPrefixes/{*}Prefix")]
        files = {decode(key).rpartition("/")[2]: size for key, size in sizes.items()}
        return files, [folder.removesuffix("/").rpartition("/")[2] for folder in folders]


def find_in_bucket(uri: S3Object, options: SourceOptions) -> FoundFiles:
    """Finds the object that a URI names, or the one model in a folder, with any further parts."""
    bucket, first = _open_bucket(uri.bucket, options), uri.key
    if not first.rpartition("/")[2]:
        first += only_model(list(bucket.list_folder(first)[0]), f"s3://{uri.bucket}/{uri.key}")
    parts = [(key.rpartition("/")[2], bucket.url_of("get_object", Key=key)) for key in part_names(first)]
    return FoundFiles(list(map_concurrently(lambda part: open_remote(*part, bucket.access), parts)))


def quantizations_in_bucket(uri: S3Object, name: str, options: SourceOptions) -> list[Quantization]:
    folder = uri.key[: uri.key.rfind("/") + 1]
    found = in_nearby_folders(folder, name, _open_bucket(uri.bucket, options).list_folder)
    return [Quantization(f"s3://{uri.bucket}/{key}", size) for key, size in found.items()]


def _open_bucket(name: str, options: SourceOptions) -> _Bucket:
    with _aws_errors():
        session = botocore.session.Session()
        # Whoever may name a model must not get the node's own role. Off EC2, the lookup would only wait.
        if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
            session.get_component("credential_provider").remove("iam-role")
        region = options.region or os.environ.get("AWS_REGION") or session.get_config_variable("region")

        def client_with(config: Config) -> Any:
            return session.create_client(
                "s3", region or "us-east-1", endpoint_url=options.endpoint, config=config
            )

        client = client_with(Config(signature_version=UNSIGNED))
        # Without the virtual style, the URLs would name Amazon's global host. The client is asked for its
        # endpoint because the AWS settings may name one too.
        if not options.endpoint and client.meta.endpoint_url.endswith(".amazonaws.com"):
            client = client_with(Config(signature_version=UNSIGNED, s3={"addressing_style": "virtual"}))
        check_endpoint(client.meta.endpoint_url)
        ambient = (
            session.get_credentials() if options.ambient_credentials and not options.credentials else None
        )
    return _Bucket(name, client, _S3Access(region or "us-east-1", options.credentials, ambient))


@contextmanager
def _aws_errors() -> Iterator[None]:
    """Turns botocore's errors into `ModelForbidden`, without their messages."""
    try:
        yield
    except (BotoCoreError, ClientError, ValueError, OSError) as error:
        # Its message may quote a file of keys, or what a credential process printed.
        raise forbidden(f"the AWS settings or credentials cannot be used ({type(error).__name__})") from None
