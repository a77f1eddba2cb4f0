"""Real weights, and the GGUF files made from them. Made once and kept between runs."""

import functools
import hashlib
import subprocess
from pathlib import Path

from filelock import FileLock
from huggingface_hub import hf_hub_download

from layerline.convert import conversion
from support.requirements import CACHE, llama_cpp

_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


def repository(size):
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


@functools.cache
def original(size):
    """File by file, since a mirror may serve a commit's files and yet not list them."""
    (folder,) = {Path(hf_hub_download(repository(size), name)).parent for name in _FILES}
    return folder


@functools.cache
def _folder():
    """Keyed by the converter's source, so that a change to it is never judged by its older output."""
    sources = sorted(Path(conversion.__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    folder = CACHE / "test-models" / digest[:12]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def converted(size, quantization):
    """Written by our converter."""
    path = _folder() / f"SmolLM2-{size}-Instruct-{quantization}.gguf"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            conversion.convert(original(size), path, quantization, name=f"SmolLM2-{size}-Instruct")
    return path


def quantized(size, quantization):
    """Written by llama-quantize."""
    path = _folder() / f"SmolLM2-{size}-Instruct-llama-{quantization}.gguf"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            partial = path.with_suffix(".partial")
            command = [llama_cpp("llama-quantize"), converted(size, "F16"), partial, quantization]
            subprocess.run(command, check=True, capture_output=True)
            partial.rename(path)
    return path
