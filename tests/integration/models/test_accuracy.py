"""Our arithmetic, judged by transformers on the original weights and by llama.cpp on the same file."""

import re
import subprocess

import numpy as np
import pytest
import torch
import transformers

from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.reference.backend import ReferenceBackend
from support import models, transformers_judge
from support.requirements import llama_cpp
from support.runtime import all_logits, load_whole

TEXT = " ".join(transformers_judge.PROSE.split())[:25_000]
BACKENDS = {"native": NativeBackend, "reference": lambda: ReferenceBackend(torch.device("cpu"))}


def two_threads(name="native"):
    backend = BACKENDS[name]()
    backend.use_threads(2)
    return backend


@pytest.fixture(scope="module")
def tokens():
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(models.original("135M"))
    return tokenizer.encode(TEXT, add_special_tokens=False)


@pytest.mark.parametrize("count", [150, pytest.param(600, marks=pytest.mark.long)])
def test_f16_logits_agree_with_transformers(tokens, count):
    with torch.no_grad():
        expected = transformers_judge.model()(torch.tensor([tokens[:count]])).logits[0].numpy()
    for name in BACKENDS:
        logits = all_logits(load_whole(models.converted("135M", "F16"), two_threads(name)), tokens[:count])
        agreement = (logits.argmax(1) == expected.argmax(1)).mean()
        print(f"{name}: the same top token at {agreement:.2%}")
        assert agreement >= 0.99
        assert np.abs(logits - expected).mean() < 0.01


@pytest.mark.long
@pytest.mark.parametrize("quantization", ["Q8_0", "Q4_K_M"])
def test_perplexity_is_within_one_percent_of_llama_cpps(tokens, quantization, tmp_path):
    path, context, chunks = models.quantized("135M", quantization), 256, 6
    (tmp_path / "text").write_text(TEXT)
    command = [
        llama_cpp("llama-perplexity"),
        "-m",
        path,
        "-f",
        tmp_path / "text",
        "-c",
        context,
        "--chunks",
        chunks,
    ]
    judge = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    expected = float(re.search(r"PPL = ([\d.]+)", judge.stdout + judge.stderr)[1])

    model, losses = load_whole(path, two_threads()), []
    for chunk in np.reshape(tokens[: context * chunks], (chunks, context)):
        # llama-perplexity scores the second half of each chunk.
        logits = torch.tensor(all_logits(model, chunk)[context // 2 : -1])
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(chunk[context // 2 + 1 :])))
    perplexity = float(torch.stack(losses).mean().exp())
    print(f"{quantization}: {perplexity:.4f} against {expected:.4f}")
    assert perplexity == pytest.approx(expected, rel=0.01)
