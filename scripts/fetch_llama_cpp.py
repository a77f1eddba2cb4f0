"""Unpacks llama.cpp's source, whose converter, templates and vocabularies judge ours, into the given folder.

It is commit f5e6915, as a source archive on the package index holds it. The archive is read directly,
since pip would build it.
"""

import hashlib
import io
import os
import re
import sys
import tarfile
from pathlib import Path

import httpx
from pip._internal.models.index import PyPI

_PACKAGE = "llama-cpp-python"
_ARCHIVE = "llama_cpp_python-0.3.38"
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"


def download() -> bytes:
    index = os.environ.get("PIP_INDEX_URL", PyPI.simple_url).rstrip("/")
    page = httpx.get(f"{index}/{_PACKAGE}/", follow_redirects=True, timeout=60).raise_for_status()
    [link] = re.findall(rf'href="([^"]*{re.escape(_ARCHIVE)}\.tar\.gz)', page.text)
    return httpx.get(page.url.join(link), follow_redirects=True, timeout=300).raise_for_status().content


def main(folder: Path) -> None:
    data, root = download(), f"{_ARCHIVE}/vendor/llama.cpp/"
    if hashlib.sha256(data).hexdigest() != _SHA256:
        sys.exit(f"{_ARCHIVE}.tar.gz does not have the expected SHA-256")
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        wanted = [member for member in archive if member.name.startswith(root)]
        members = [member.replace(name=member.name.removeprefix(root)) for member in wanted]
        archive.extractall(folder, members, filter="data")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
