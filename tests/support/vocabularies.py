"""Small vocabularies as GGUF metadata and as tokenizer.json, and llama.cpp's verdict on them."""

import json
import random
import subprocess

import gguf
import tokenizers
from gguf import TokenType
from hypothesis import strategies as st
from tokenizers.pre_tokenizers import ByteLevel

from layerline.models.gguf_header import read_header
from support.requirements import llama_cpp

ADDED = {
    "<unk>": TokenType.UNKNOWN,
    "<s>": TokenType.CONTROL,
    "</s>": TokenType.CONTROL,
    "<|eot_id|>": TokenType.CONTROL,
    "<|a_long_control_token|>": TokenType.CONTROL,
    "<tool é>": TokenType.USER_DEFINED,
    "[PAD6]": TokenType.UNUSED,
}
BOS, EOS, EOT, CONTROL, TOOL, PADDING = range(1, 7)
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]

FRAGMENTS = [
    *["the", "Hello", "HTTPServer", "camelCase", "don't", "WE'LL", "naïve", "привет", "日本語", "🦙"],
    *["カタカナ", "한국어", "مرحبا", "\u201c", "\u3002", "\uff0c", "\u3000", "\xa0", "\\", "`", "["],
    *["1", "23", "4567890", "½", ".", "?!", "/", "$", "+=", "(", "_", "<s>", "<|im_end|>"],
    *[" ", " ", " ", "   ", " " * 21, "\n", "\n\n", "\r\n", "\t"],
]
MIXED = "".join(random.Random(0).choices(FRAGMENTS, k=4000))
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4)).map("".join)


def metadata(types, **keys):
    keys = {"tokens": list(types), "token_type": [int(kind) for kind in types.values()]} | keys
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}


def byte_level(more=None, **keys):
    types = ADDED | dict.fromkeys([*sorted(ByteLevel.alphabet()), "ab", "abc"], TokenType.NORMAL)
    usual = {"model": "gpt2", "pre": "gpt-2", "merges": ["a b"], "bos_token_id": BOS, "eos_token_id": EOS}
    return metadata(types | (more or {}), **usual | keys)


def sentencepiece(more=None, **keys):
    types = ADDED | dict.fromkeys(BYTES, TokenType.BYTE)
    types |= dict.fromkeys(["▁", "a", "b", "c", "bc", "ab"], TokenType.NORMAL) | (more or {})
    return metadata(types, **{"model": "llama", "scores": [-float(i) for i in range(len(types))]} | keys)


def trained(pre_tokenizer, reserved, alphabet=()):
    """The vocabulary and merges of a BPE model that has seen MIXED."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1500, special_tokens=reserved, initial_alphabet=list(alphabet), show_progress=False
    )
    backend.train_from_iterator(MIXED.replace("<|im_end|>", "<s>").split("<s>"), trainer)
    model = json.loads(backend.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(merge) for merge in model["merges"]]}


def metadata_of(path):
    with path.open("rb") as file:
        return read_header(file, path.stat().st_size).metadata


def write_vocabulary(path, keys):
    """A GGUF with no tensors."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        is_id = key.endswith("_token_id")
        kind = gguf.GGUFValueType.UINT32 if is_id else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    return finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return writer.path


def llama_cpp_ids(path, text, *, parse_special=True, programs=llama_cpp):
    command = [programs("llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    command += [] if parse_special else ["--no-parse-special"]
    return json.loads(subprocess.run(command, input=text.encode(), check=True, capture_output=True).stdout)
