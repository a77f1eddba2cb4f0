"""Converts real tokenizers, counts the texts that judges read otherwise, and measures what opening costs."""

import argparse
import json
import random
import subprocess
import tempfile
import time
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import gguf
import tokenizers

from layerline.convert.tokenizer.vocabulary import add_vocabulary
from layerline.models.gguf_header import read_header
from layerline_coordinator.tokenizer.process_client import open_tokenizer
from layerline_coordinator.tokenizer.tokenizer import Tokenizer

FRAGMENTS = [
    *["the", "Hello", " world", "HTTPServer", "camelCase", "don't", "WE'LL", "naïve", "привет", "Привет"],
    *["日本語", "カタカナ", "한국어", "नमस्ते", "สวัสดี", "مرحبا", "🦙", "1", "23", "4567890", "½", "²"],
    *[".", "?!", "/", "$", "+=", "(", "_", "\\", "`", "\u201c", "\u3002", "<s>", "</s>", "<b>", "<table>"],
    *[" ", " ", " ", "  ", " " * 40, "\n", "\n\n", "\n" * 35, "\r\n", "\t", "\xa0", "\u3000", "\ufeff"],
]


def random_texts(count, fragments):
    rng = random.Random(0)
    for _ in range(count):
        parts = rng.choices([*fragments, *map(chr, rng.sample(range(1, 0x800), 4))], k=rng.randrange(1, 14))
        yield unicodedata.normalize("NFC", "".join(parts))


def converted(folder, size, path):
    writer = gguf.GGUFWriter(path, "llama")
    add_vocabulary(writer, folder, SimpleNamespace(vocab_size=size, bos_token_id=None, eos_token_id=None))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with path.open("rb") as file:
        return read_header(file, path.stat().st_size).metadata


def opened(*arguments):
    """The tokenizer, the time that a coordinator takes to open it, and the longest that its loop waits."""
    started = last = time.perf_counter()
    pause = 0
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(open_tokenizer, *arguments, 1 << 21)
        while not building.done():
            time.sleep(0.005)
            now = time.perf_counter()
            pause, last = max(pause, now - last), now
    building.result()
    return Tokenizer(*arguments), f"opens in {last - started:.1f} s, with a pause of {1e3 * pause:.0f} ms"


def differences_from_llama_cpp(program, path, tokenizer, texts):
    """One run reads all the texts, with an end token between them."""
    end = tokenizer.special_texts["eos_token"]
    (end_id,) = tokenizer.encode(end, add_special=False, parse_special=True)
    text = end.join(text.replace(end, "") for text in texts)
    command = [program, "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    theirs = json.loads(subprocess.run(command, input=text.encode(), check=True, capture_output=True).stdout)
    ours = tokenizer.encode(text, add_special=True, parse_special=True)
    apart = (" ".join("|" if i == end_id else str(i) for i in ids).split("|") for ids in (ours, theirs))
    return sum(a != b for a, b in zip(*apart, strict=True))


def report(folder, options, path):
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    added = [token.content for token in original.get_added_tokens_decoder().values() if token.special]
    texts = list(random_texts(options.texts, [f for f in FRAGMENTS if f not in options.without] + added[:4]))
    expected = [original.encode(text, add_special_tokens=False).ids for text in texts]
    metadata = converted(folder, original.get_vocab_size(), path)
    files = {kind: (folder / f"{kind}.json").read_bytes() for kind in ("tokenizer", "tokenizer_config")}
    print(f"{folder.name}: {original.get_vocab_size():,} tokens, {metadata['tokenizer.ggml.pre']}")
    for name, supplied in (("GGUF", {}), ("supplied", files)):
        tokenizer, cost = opened(metadata, supplied)
        ours = [tokenizer.encode(text, add_special=False, parse_special=True) for text in texts]
        wrong = sum(a != b for a, b in zip(ours, expected, strict=True))
        print(f"  {name}: {cost}; {wrong} of {len(texts)} texts differ from the original")
        if not supplied:
            wrong = differences_from_llama_cpp(options.llama_tokenize, path, tokenizer, texts)
            print(f"  {name}: {wrong} differ from llama.cpp")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="each with tokenizer.json and its config")
    parser.add_argument("--llama-tokenize", default="llama-tokenize")
    parser.add_argument("--texts", type=int, default=3000)
    parser.add_argument("--without", nargs="*", default=[], help="fragments to leave out of the texts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for folder in options.folders:
            report(folder, options, Path(scratch) / "vocabulary.gguf")


if __name__ == "__main__":
    main()
