"""Several answers, log probabilities and penalties, through the official client and against transformers."""

from collections import Counter, defaultdict

import numpy as np
import openai
import pytest
import torch
import transformers

from support import transformers_judge

STORY = "Once upon a time, in a café by the sea 🌊, there lived a cat who"
QUESTION = [{"role": "user", "content": "Tell me about Spain."}]
TOLERANCE = 0.05  # of F16 weights and KV against float32


def complete(client, stream=False, **options):
    """The choices as dictionaries, and the usage, the same whether streamed or not."""
    options = {"model": "any", "prompt": STORY, "max_tokens": 8} | options
    if not stream:
        reply = client.completions.create(**options)
        return [choice.model_dump() for choice in reply.choices], reply.usage
    *chunks, last = client.completions.create(**options, stream=True, stream_options={"include_usage": True})
    choices = defaultdict(lambda: {"text": "", "logprobs": None, "finish_reason": None})
    for (part,) in (chunk.choices for chunk in chunks):
        choice = choices[part.index]
        assert not choice["finish_reason"]
        choice |= {
            "index": part.index,
            "text": choice["text"] + part.text,
            "finish_reason": part.finish_reason,
        }
        if part.logprobs:
            before = choice["logprobs"] or defaultdict(list)
            choice["logprobs"] = {name: before[name] + more for name, more in part.logprobs}
    return [choices[index] for index in range(len(choices))], last.usage


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_of_a_list_gets_the_n_answers_that_it_would_get_alone(client, stream):
    prompts = [STORY, "The sum of"]
    tokens = [transformers_judge.tokenizer().encode(prompt) for prompt in prompts]
    alone = [complete(client, prompt=p, seed=seed)[0][0]["text"] for p in prompts for seed in (5, 6, 7)]
    assert len(set(alone)) == 6
    for given in (prompts, tokens):
        choices, usage = complete(client, stream, prompt=given, seed=5, n=3)
        assert [(choice["index"], choice["text"]) for choice in choices] == list(enumerate(alone))
        assert (usage.prompt_tokens, usage.completion_tokens) == (sum(map(len, tokens)), 6 * 8)
    assert complete(client, stream, prompt=tokens[1], seed=5)[0][0]["text"] == alone[3]


@pytest.mark.parametrize("as_tokens", [False, pytest.param(True, marks=pytest.mark.long)])
def test_echoed_logprobs_are_those_of_transformers(client, as_tokens):
    text = STORY + " slept," * 28  # more positions than one step has logits for
    prompt = transformers_judge.tokenizer().encode(text)
    tokens = prompt + transformers_judge.greedy(prompt, 8)
    expected = transformers_judge.logprobs(tokens)
    options = {"prompt": prompt if as_tokens else text, "temperature": 0, "echo": True, "logprobs": 3}
    complete(client, prompt=text)  # a cached prompt must be scored all the same
    (choice,), _ = complete(client, **options)
    assert complete(client, True, **options)[0] == [choice]

    listed = choice["logprobs"]
    assert choice["text"] == transformers_judge.tokenizer().decode(tokens)
    assert (listed["token_logprobs"][0], listed["top_logprobs"][0]) == (None, None)
    chosen = expected[np.arange(len(tokens) - 1), tokens[1:]]
    assert listed["token_logprobs"][1:] == pytest.approx(chosen, abs=TOLERANCE)
    for top, row in zip(listed["top_logprobs"][1:], expected, strict=False):
        assert sorted(top.values())[-3:] == pytest.approx(np.sort(row)[-3:], abs=TOLERANCE)
    whole = [
        pair for pair in zip(listed["tokens"], listed["text_offset"], strict=True) if "\\x" not in pair[0]
    ]
    assert 0 < len(tokens) - len(whole) < 5
    assert all(choice["text"].startswith(token, offset) for token, offset in whole)


def test_a_prompt_can_be_scored_with_nothing_generated(client):
    (choice,), usage = complete(client, echo=True, logprobs=0, max_tokens=0)
    assert (choice["text"], choice["finish_reason"], usage.completion_tokens) == (STORY, "length", 0)
    assert len(choice["logprobs"]["tokens"]) == usage.prompt_tokens
    assert complete(client, echo=True, seed=1)[0][0]["text"] == STORY + complete(client, seed=1)[0][0]["text"]


def test_best_of_returns_the_likeliest_answers(client):
    every, _ = complete(client, n=4, seed=3, logprobs=0)
    every.sort(key=lambda choice: -np.mean(choice["logprobs"]["token_logprobs"]))
    best, usage = complete(client, n=2, best_of=4, seed=3)
    assert [(c["text"], c["logprobs"]) for c in best] == [(c["text"], None) for c in every[:2]]
    assert usage.completion_tokens == 4 * 8


def test_a_chat_s_logprobs_are_those_of_transformers(client):
    prompt = transformers_judge.chat_tokens(QUESTION)
    answer = transformers_judge.greedy(prompt, 10)
    expected = transformers_judge.logprobs(prompt + answer)[len(prompt) - 1 :]
    options = {"model": "any", "messages": QUESTION, "temperature": 0, "max_tokens": 10, "n": 2}
    options |= {"logprobs": True, "top_logprobs": 4}
    first, second = client.chat.completions.create(**options).choices
    listed = first.logprobs.content
    assert bytes(byte for each in listed for byte in each.bytes).decode() == first.message.content
    assert [each.logprob for each in listed] == pytest.approx(expected[range(10), answer], abs=TOLERANCE)
    for each, row in zip(listed, expected, strict=False):
        assert [top.logprob for top in each.top_logprobs] == pytest.approx(-np.sort(-row)[:4], abs=TOLERANCE)
        assert each.top_logprobs[0].token == each.token
    with client.chat.completions.stream(**options) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices
    for choice in (second, *streamed):
        assert (choice.message.content, choice.logprobs.content) == (first.message.content, listed)


class OpenAiPenalties(transformers.LogitsProcessor):
    """As OpenAI's guide defines them."""

    def __init__(self, start, frequency, presence):
        self.start, self.frequency, self.presence = start, frequency, presence

    def __call__(self, tokens, scores):
        counts = torch.bincount(tokens[0, self.start :], minlength=scores.shape[1])
        return scores - counts * self.frequency - (counts > 0) * self.presence


def test_penalties_and_biases_give_the_text_that_transformers_gives(client):
    text = "one two one two one two one"
    prompt = transformers_judge.tokenizer().encode(text)
    (two,) = transformers_judge.tokenizer().encode(" two")
    cases = [
        ({}, {}),
        ({"repetition_penalty": 1.7}, {"repetition_penalty": 1.7}),
        ({"frequency_penalty": 1.5}, {"logits_processor": [OpenAiPenalties(len(prompt), 1.5, 0)]}),
        ({"presence_penalty": 2}, {"logits_processor": [OpenAiPenalties(len(prompt), 0, 2)]}),
        ({"logit_bias": {str(two): -100}}, {"sequence_bias": {(two,): -100.0}}),
    ]
    texts = []
    for ours, theirs in cases:
        texts.append(
            transformers_judge.tokenizer().decode(transformers_judge.greedy(prompt, 10, **theirs), True)
        )
        for stream in (False, True):
            (choice,), _ = complete(
                client, stream, prompt=text, temperature=0, max_tokens=10, extra_body=ours
            )
            assert choice["text"] == texts[-1], ours
    assert len(set(texts)) >= 4


def test_answers_follow_the_distribution_that_transformers_would_sample(client):
    prompt = transformers_judge.tokenizer().encode("My favourite colour is")
    scores = torch.tensor(transformers_judge.logprobs(prompt)[-1:])
    for warp in (transformers.TopKLogitsWarper(12), transformers.TypicalLogitsWarper(0.8)):
        scores = warp(None, scores)
    chances = scores.softmax(-1)[0]
    expected = {
        transformers_judge.tokenizer().decode([i]): 256 * float(chances[i]) for i in chances.nonzero()[:, 0]
    }
    options = {"prompt": prompt, "max_tokens": 1, "n": 128, "extra_body": {"top_k": 12, "typical_p": 0.8}}
    counts = Counter(
        choice["text"] for seed in (0, 128) for choice in complete(client, seed=seed, **options)[0]
    )
    assert counts.keys() == expected.keys()
    chi_squared = sum((counts[text] - count) ** 2 / count for text, count in expected.items())
    assert chi_squared < 31.3  # one in a thousand, for 12 kinds


def test_content_parts_and_the_developer_role_are_plain_messages(client):
    def ask(*messages):
        reply = client.chat.completions.create(
            model="any", messages=messages, seed=1, max_completion_tokens=6
        )
        return reply.choices[0].message.content, reply.usage.prompt_tokens

    parts = [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind."}]
    plain = [{"role": "system", "content": "Be brief.\nBe kind."}, *QUESTION]
    assert ask({"role": "developer", "content": parts}, *QUESTION) == ask(*plain)
    assert ask(*plain)[1] == len(transformers_judge.chat_tokens(plain))
    with pytest.raises(openai.BadRequestError, match="only text, and no image_url") as refusal:
        ask({"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]})
    assert (refusal.value.param, refusal.value.type) == ("messages.0.content.0", "invalid_request_error")


@pytest.mark.parametrize(
    "options,named",
    [
        ({"tool_choice": "required"}, "no tool to call"),
        ({"tool_choice": {"type": "function", "function": {"name": "g"}}}, "'g' is not among the tools"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"modalities": ["text", "audio"]}, "modalities is not supported"),
        ({"functions": [{"name": "f"}]}, "functions is not supported"),
    ],
)
def test_what_would_be_ignored_is_refused(client, options, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.chat.completions.create(model="any", messages=QUESTION, **options)
