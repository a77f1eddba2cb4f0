"""transformers on the original weights of SmolLM2-135M."""

import functools
from pydoc_data.topics import topics

import torch
import transformers

from support import models

# Python's own reference manual.
PROSE = " ".join(text for _, text in sorted(topics.items()))


@functools.cache
def tokenizer():
    return transformers.PreTrainedTokenizerFast.from_pretrained(models.original("135M"))


@functools.cache
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(models.original("135M"), dtype=torch.float32)


def logprobs(tokens):
    """Row i is of the token after token i."""
    with torch.no_grad():
        return model()(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()


def greedy(tokens, count, **options):
    new = model().generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False, **options)
    return new[0, len(tokens) :].tolist()


def chat_tokens(messages):
    return tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
