"""Pairs a chat template with a vocabulary of its own, to make prompts as a server does."""

import re

import tokenizers
from gguf import TokenType
from transformers import PreTrainedTokenizerFast

from layerline_coordinator.api.openai.chat_fields import ChatFields
from layerline_coordinator.chat_template.template import ChatTemplate
from layerline_coordinator.parsers.detection import detect_output_format
from layerline_coordinator.serving.chat_prompt import write_prompt
from layerline_coordinator.tokenizer.tokenizer import Tokenizer
from support.vocabularies import byte_level

_MARKER = re.compile(r"<[^<>\s'~+{}]{1,40}>|\[/?[A-Z_]{3,}\]")
# Some templates put these together from a role.
_OF_ROLES = [f"<|{role}|>" for role in ("system", "user", "assistant", "tool")]
_JUDGE = PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()), bos_token="<s>", eos_token="</s>"
)


def markers_in(source):
    return [*_MARKER.findall(source), *_OF_ROLES]


class Prompter:
    """Makes and tokenizes prompts with one template.

    Unless a `vocabulary` is given, each byte is a token and each marker in the source a control token.
    """

    def __init__(self, source, vocabulary=None, supplied=None):
        self.source = source
        if vocabulary is None:
            vocabulary = byte_level(dict.fromkeys(markers_in(source), TokenType.CONTROL))
        self.tokenizer = Tokenizer(vocabulary, supplied)
        template = ChatTemplate({"tokenizer.chat_template": source}, self.tokenizer)
        self.template, self.output_format = detect_output_format(template, self.tokenizer)

    def prompt(self, messages, **fields):
        return write_prompt(self.template, self.output_format, ChatFields(messages=messages, **fields).chat)

    def tokens(self, messages, **fields):
        return self.encode(self.prompt(messages, **fields))

    def encode(self, prompt):
        return self.tokenizer.encode_prompt(prompt.text, prompt.literal)

    def controls(self, tokens):
        names = self.tokenizer.control_names
        return [names[token].decode() for token in tokens if token in names]

    def spelled(self, tokens):
        """Returns the text of the tokens, in which a control token leaves no trace."""
        return b"".join(map(self.tokenizer.token_bytes, tokens)).decode()

    def judged(self, messages, tools=None, **options):
        """Returns what transformers renders."""
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        return _JUDGE.apply_chat_template(
            messages, tools, chat_template=self.source, tokenize=False, **options
        )


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def called(name, arguments, call_id="call00001"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(parameters, description="Tide times", name="tide"):
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }
