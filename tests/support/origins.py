"""Places that models come from, all on loopback: a real S3 server, a real registry, and two imitations."""

import base64
import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from urllib.parse import parse_qs

import botocore.session
import httpx
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from layerline.sources.model_reader import ModelReader
from layerline.sources.options import SourceOptions
from layerline.sources.resolve import resolve
from layerline.sources.server.range_server import SourceServer
from layerline.sources.uri import parse_uri
from support.processes import eventually, free_port
from support.range_server import RangeHandler
from support.requirements import CACHE, llama_cpp, missing

S3_KEY, S3_SECRET = "reader-key", "hush-s3/secret+1"
REGISTRY_USER, REGISTRY_PASSWORD = "puller", "hush-registry"
_REGISTRY_BCRYPT = "$2b$04$Ki5bKYSbMV9PBFv8J6KkHukdZMiE/vOjOvuhBixAlO36uK38ZU66C"


@contextlib.contextmanager
def offered(uri, progress=lambda *_: None, **options):
    """Yields the location that shards are told, while a source runs."""
    with contextlib.closing(SourceServer("127.0.0.1", 0)) as source:
        source.model = resolve(parse_uri(str(uri)), progress, SourceOptions(**options))
        yield source.location_of(source.model, "127.0.0.1")


def read(location, start=0, size=None):
    size = location.size - start if size is None else size
    return b"".join(ModelReader(location).read(start, size))


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def split(path, folder, tensors, stem="m"):
    folder.mkdir(parents=True, exist_ok=True)
    command = [llama_cpp("llama-gguf-split"), "--split-max-tensors", str(tensors), path, folder / stem]
    subprocess.run(command, check=True, capture_output=True)
    return sorted(folder.glob(f"{stem}-*.gguf"))


def secret(folder, **keys):
    """Writes a Secret as the kubelet mounts one, with the line break that `echo` adds."""
    folder.mkdir(exist_ok=True)
    for key, value in keys.items():
        (folder / key).write_text(value + "\n")
    return folder


def pull_secret(folder, host, password=REGISTRY_PASSWORD):
    auth = base64.b64encode(f"{REGISTRY_USER}:{password}".encode()).decode()
    return secret(folder, **{".dockerconfigjson": json.dumps({"auths": {host: {"auth": auth}}})})


def program(name):
    path = shutil.which(name, path=f"{CACHE / 'judge/bin'}{os.pathsep}{os.environ['PATH']}")
    return path or missing(f"the program {name}")


@contextlib.contextmanager
def _running(command, folder, ready):
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            eventually(lambda: process.poll() is not None or ready())
            assert process.poll() is None, os.pread(log.fileno(), 1 << 20, 0).decode()
            yield
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def seaweedfs(folder):
    """Yields a client. The bucket `private` needs the keys, and anyone may read `public`."""
    identities = [
        {
            "name": "reader",
            "credentials": [{"accessKey": S3_KEY, "secretKey": S3_SECRET}],
            "actions": ["Admin", "Read", "Write", "List"],
        },
        {"name": "anonymous", "actions": ["Read:public"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = {name: free_port() for name in (*names, "metricsPort")}
    command = [
        program("weed"),
        f"-logdir={folder}",
        "server",
        "-dir=.",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=64",
        "-master.raftHashicorp",
        "-master.electionTimeout=1s",
        "-volume.max=100",
        "-volume.minFreeSpace=1MiB",
        "-s3",
        "-s3.config=s3.json",
        "-s3.port.iceberg=0",
        "-s3.localSocket=s3.sock",
        "-filer.localSocket=filer.sock",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    client = botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{ports['s3.port']}",
        aws_access_key_id=S3_KEY,
        aws_secret_access_key=S3_SECRET,
        config=Config(retries={"total_max_attempts": 1}, proxies={}),
    )

    def ready():
        with contextlib.suppress(BotoCoreError, ClientError):
            return client.list_buckets()

    with _running(command, folder, ready):
        for bucket in ("private", "public"):
            client.create_bucket(Bucket=bucket)
        client.metrics_url = f"http://127.0.0.1:{ports['metricsPort']}/metrics"
        yield client


def s3_bytes_sent(client):
    metrics = httpx.get(client.metrics_url, trust_env=False).text
    return sum(
        map(float, re.findall(r"^\w+bucket_traffic_sent_bytes_total\S* (\S+)$", metrics, re.MULTILINE))
    )


@contextlib.contextmanager
def registry(folder):
    """The CNCF's own, behind a password. Yields its host."""
    host = f"127.0.0.1:{free_port()}"
    (folder / "htpasswd").write_text(f"{REGISTRY_USER}:{_REGISTRY_BCRYPT}\n")
    config = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": host},
        "auth": {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}},
    }
    (folder / "config.yml").write_text(json.dumps(config))
    command = [program("docker-registry"), "serve", "config.yml"]
    with _running(command, folder, lambda: httpx.get(f"http://{host}/v2/", trust_env=False).is_client_error):
        yield host


def oras_push(reference, folder, *files):
    """Returns the manifest's digest."""
    login = ["--username", REGISTRY_USER, "--password", REGISTRY_PASSWORD]
    command = [program("oras"), "push", "--plain-http", *login, reference, *files]
    done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    return re.search(r"Digest: (\S+)", done.stdout)[1]


class Hub(RangeHandler):
    """Serves org/repo from FOLDER/COMMIT. Files are redirected to a second host name, as to the hub's CDN."""

    def route(self, path):
        hub = self.server
        if path.startswith("/cdn/"):
            return self.send_file(hub.folder / path.removeprefix("/cdn/"))
        route = re.fullmatch(r"(?:/api/models)?/org/repo(?:/(?:revision|resolve)/([^/]+))?(?:/(.+))?", path)
        if not route or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return self.answer(401, X_Error_Code="RepoNotFound")
        commit = hub.refs.get(route[1] or "main", route[1])
        if not (folder := hub.folder / commit).is_dir():
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if not route[2]:
            files = [self.describe(folder, file) for file in sorted(folder.rglob("*")) if file.is_file()]
            return self.answer(200, json.dumps({"id": "org/repo", "sha": commit, "siblings": files}).encode())
        return self.answer(
            302,
            Location=f"http://localhost:{hub.server_port}/cdn/{commit}/{route[2]}?signature=hush-cdn",
            X_Repo_Commit=commit,
            X_Linked_Etag=hashlib.sha256(path.encode()).hexdigest(),
            X_Linked_Size=(folder / route[2]).stat().st_size,
        )

    def describe(self, folder, file):
        entry = {"rfilename": str(file.relative_to(folder))}
        if file.suffix == ".gguf":
            stated = self.server.stated or digest_of(file.read_bytes())
            entry["lfs"] = {"sha256": stated[7:], "size": file.stat().st_size, "pointerSize": 133}
        return entry


class TokenRegistry(RangeHandler):
    """Imitates Docker Hub: each request needs a token that expires, and blobs are on another host."""

    def route(self, path):
        server, shown = self.server, self.headers["Authorization"]
        if path.startswith("/cdn/"):
            if not self.path.endswith(f"?with={server.token}"):  # A link expires with its token.
                return self.answer(403)
            return self.send_file(server.folder / path.removeprefix("/cdn/"))
        if path == "/token":
            asked = parse_qs(self.path.partition("?")[2])
            if shown != server.login or asked != {"service": ["a,b"], "scope": ["repository:ai/m:pull"]}:
                return self.answer(401)
            return self.answer(200, json.dumps({"token": server.token}).encode())
        if shown != f"Bearer {server.token}":
            return self.answer(401, WWW_Authenticate=f'Bearer realm="{server.url}/token",service="a,b"')
        kind, _, name = path.removeprefix("/v2/ai/m/").partition("/")
        if kind == "blobs":
            link = f"http://localhost:{server.server_port}/cdn/{name}?with={server.token}"
            return self.answer(307, Location=link)
        return self.send_file(server.folder / name)
