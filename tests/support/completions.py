"""Takes a model's tokens through the detokenizer and the parser, and walks under a grammar's masks."""

import json
import os
import re
from functools import cache

import numpy as np
from llguidance import LLMatcher

from layerline_coordinator.structured_output.compiled_grammar import compile_grammar
from layerline_coordinator.structured_output.grammar_cache import build_vocabulary
from layerline_coordinator.tokenizer.detokenizer import IncrementalDetokenizer
from support.chats import called, said, tool
from support.output_formats import calls_of, read, text_of

vocabulary_of = cache(build_vocabulary)
_PORT = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "A port"}},
    "required": [],
}


def judged_turn(prompter, calls=(), content="", reasoning=None, *, judge=None, as_text=False, **variables):
    """Returns a prompt, and the tokens that a model would write after it if it wrote as its template does.

    Only transformers renders here, and nothing that was derived from the template is used.
    """
    judge, asked = judge or prompter, [said("user", "Tides?")]
    made = [
        called(name, json.dumps(arguments, ensure_ascii=False) if as_text else arguments, f"call{index:05}")
        for index, (name, arguments) in enumerate(calls)
    ]
    message = said("assistant", content) | ({"tool_calls": made} if made else {})
    message |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"] if reasoning else [], reasoning)
    tools = [tool(_PORT)]
    for thinks in (True, False):  # A template may write no reasoning where its prompt opens some.
        options = variables | {"enable_thinking": thinks}
        prompt = judge.judged(asked, tools, **options)
        whole = judge.judged([*asked, message], tools, add_generation_prompt=False, **options)
        prompt, whole = (text[text.rindex("Tides?") :] for text in (prompt, whole))
        if whole.startswith(shared := prompt):
            break
    else:
        common = os.path.commonprefix([prompt, whole])  # noqa: RUF071
        shared = re.sub(r"<[^<>]*\Z|\w*\Z", "", common)
        prompt = prompt if reasoning and whole[len(shared) :].startswith(reasoning) else shared
    tokens = prompter.tokenizer.encode_sequel(whole[len(shared) :])
    end = next((at for at, token in enumerate(tokens) if token in prompter.tokenizer.stop_ids), len(tokens))
    return prompt, tokens[:end]


def text_for_parser(prompter, tokens):
    markers = prompter.output_format.markers
    detokenizer = IncrementalDetokenizer(prompter.tokenizer, strip_leading_space=False, markers=markers)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()


def understood(prompter, prompt, tokens, use, constraint=None):
    """Returns the reasoning, content and calls, which must be the same a character at a time."""
    parts = read(prompter.output_format, text_for_parser(prompter, tokens), use, constraint, prompt)
    return text_of(parts, "reasoning"), text_of(parts, "content"), calls_of(parts)


def matcher_for(prompter, prompt, use, constraint=None):
    vocabulary = vocabulary_of(prompter.tokenizer)
    grammar = compile_grammar(vocabulary, prompter.output_format.grammar(prompt, use, constraint))
    return LLMatcher(vocabulary, grammar.text, log_level=0)


def allows(matcher, tokens):
    matcher = matcher.deep_copy()
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def random_walk(matcher, random, lures, ends):
    """Returns a whole output, of random tokens under the mask and as much of random `lures` as it allows."""
    matcher, tokens = matcher.deep_copy(), []
    for _ in range(4000):
        if matcher.is_accepting() and (matcher.is_stopped() or random.random() < 0.3):
            return tokens
        tried = random.choices(lures, k=3) if random.random() < 0.8 else []
        step = max((lure[: matcher.validate_tokens(lure)] for lure in tried), key=len, default=[])
        if not step:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            token = int(random.choice(allowed))
            assert not matcher.is_error(), (matcher.get_error(), tokens)
            step = [] if token in ends else [token]
        assert matcher.consume_tokens(step), matcher.get_error()
        tokens += step
    raise AssertionError(f"the walk does not end: {tokens}")
