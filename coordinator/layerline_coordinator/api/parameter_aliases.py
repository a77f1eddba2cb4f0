"""Accepts the parameters of llama.cpp, vLLM, SGLang, Ollama, TGI, OpenRouter and transformers.

Each one that would change a completion is either rewritten as ours or refused.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

_Fields = dict[str, Any]

# These hold further parameters.
_GROUPS = ("extra_body", "options", "sampling_params", "parameters")
# Each row has the names of one parameter, and the values that clients send when they have not set it.
_SYNONYMS: list[tuple[tuple[str, ...], tuple[object, ...]]] = [
    (
        (
            *("max_tokens", "max_new_tokens", "max_completion_tokens", "max_output_tokens"),
            *("n_predict", "num_predict"),
        ),
        (-1, -2),
    ),
    (("repetition_penalty", "repeat_penalty", "rep_pen"), (1,)),
    (("typical_p", "typical", "typ_p"), (1,)),
    (("seed", "random_seed", "sampling_seed", "sampler_seed"), (-1,)),
    (("stop", "stop_sequences", "stop_sequence", "stopping_strings"), ([],)),
    (("n", "n_cmpl", "num_return_sequences"), (1,)),
    (("include_stop_str_in_output", "no_stop_trim"), (False,)),
]
# These fields constrain the output. Each maps to the `type` of ours that it stands for.
_CONSTRAINTS = {
    **dict.fromkeys(["json_schema", "guided_json", "format"], "json"),
    **dict.fromkeys(["regex", "guided_regex"], "regex"),
    **dict.fromkeys(["grammar", "guided_grammar", "ebnf"], "grammar"),
    "guided_choice": "choice",
}

# These are refused, except with the values listed, which mean "off" and which clients often send.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["audio", "web_search_options", "prompt_logprobs", "truncate_prompt_tokens"], ()),
    **dict.fromkeys(["structural_tag", "prompt_embeds", "image_data", "max_length", "text"], ()),
    **dict.fromkeys(["suffix", "input_prefix", "input_suffix", "tool_prompt", "system"], ("",)),
    **dict.fromkeys(["chat_template", "template", "lora_path", "adapter_id", "negative_prompt"], ("",)),
    **dict.fromkeys(["custom_logit_processor", "stop_regex", "banned_strings", "images"], ("", [])),
    **dict.fromkeys(["functions", "allowed_token_ids", "bad_words", "bad_words_ids", "documents"], ([],)),
    **dict.fromkeys(["lora", "samplers", "logits_processors", "grammar_triggers"], ([],)),
    **dict.fromkeys(["transforms", "plugins", "suppress_tokens"], ([],)),
    **dict.fromkeys(["min_tokens", "min_new_tokens", "min_length", "n_probs", "n_indent"], (0,)),
    **dict.fromkeys(["mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability"], (0,)),
    **dict.fromkeys(["dynatemp_range", "smoothing_factor", "epsilon_cutoff", "eta_cutoff"], (0,)),
    **dict.fromkeys(["no_repeat_ngram_size", "penalty_alpha"], (0,)),
    **dict.fromkeys(["top_a", "top_n_sigma", "t_max_predict_ms"], (0, -1)),
    **dict.fromkeys(["length_penalty", "tfs_z", "tfs", "num_beams", "guidance_scale"], (1,)),
    **dict.fromkeys(["use_beam_search", "watermark", "grammar_lazy", "post_sampling_probs"], (False,)),
    **dict.fromkeys(["raw", "ban_eos_token", "dynamic_temperature", "return_logprob"], (False,)),
    **dict.fromkeys(["return_token_ids", "return_tokens_as_token_ids"], (False,)),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "skip_special_tokens": (True,),
    "min_keep": (0, 1),
    "adaptive_target": (-1,),
}
_INSTEAD = {
    "functions": "tools",
    "function_call": "tool_choice",
    "tools": "/v1/chat/completions",
    "system": "a message with the role system",
    "text": "response_format",
    "max_length": "max_tokens",
    "raw": "/v1/completions",
    "stop_regex": "stop",
    "prompt_logprobs": "echo and logprobs on /v1/completions",
    "truncate_prompt_tokens": "truncate on /generate",
    **dict.fromkeys(["suffix", "input_prefix", "input_suffix"], "the model's own infill tokens in prompt"),
    **dict.fromkeys(["chat_template", "template"], "the server's --chat-template or model.chatTemplate"),
    **dict.fromkeys(["n_probs", "return_logprob", "top_logprobs"], "logprobs"),
    **dict.fromkeys(["bad_words", "bad_words_ids", "suppress_tokens", "allowed_token_ids"], "logit_bias"),
    **dict.fromkeys(["min_tokens", "min_new_tokens", "min_length", "ban_eos_token"], "ignore_eos"),
    **dict.fromkeys(["mirostat", "mirostat_mode", "tfs_z", "tfs", "top_a", "top_n_sigma"], "top_p or min_p"),
    **dict.fromkeys(["dry_multiplier", "no_repeat_ngram_size"], "repetition_penalty"),
    **dict.fromkeys(["use_beam_search", "num_beams"], "best_of"),
    **dict.fromkeys(["logit_bias", "stop_token_ids", "ignore_eos", "n"], "/v1/completions"),
}
GENERATION_NAMES = frozenset({*_CONSTRAINTS, *(name for names, _ in _SYNONYMS for name in names)})


def unsupported_error(name: str) -> ValueError:
    return ValueError(f"{name} is not supported" + (f"; use {_INSTEAD[name]}" if name in _INSTEAD else ""))


def resolve_aliases(body: _Fields, ours: Collection[str]) -> _Fields:
    """Returns the body under the names in `ours`. Raises `ValueError` where its fields disagree."""
    given = {name: value for name, value in body.items() if value is not None}
    for group in _GROUPS:
        if isinstance(members := given.pop(group, None), dict):
            for name, value in members.items():
                if value is not None:
                    _set(given, name, value, f"{group}.{name}")
    for names, unset in _SYNONYMS:
        own = next((name for name in names if name in ours), names[0])
        others = [(name, given.pop(name)) for name in names if name in given and name not in (own, *ours)]
        for name, value in sorted(others, key=lambda other: other[1] in unset):
            if not (value in unset and own in given):
                _set(given, own, value, name)
    own = "response_format" if "response_format" in ours else "grammar"
    if given.get(own) == {"type": "text"}:
        del given[own]
    for name, constraint in list(_constraints(given, own)):
        # The schema says more.
        if constraint["type"] == "json" and given.get(own) == {"type": "json_object"}:
            del given[own]
        _set(given, own, constraint, name)
    if "do_sample" not in ours and given.pop("do_sample", None) is False:
        given["temperature"] = 0
    _apply_penalty_window(given)
    return given


def _set(given: _Fields, own: str, value: object, origin: str) -> None:
    """Sets a field under our name, or raises `ValueError` if it already has another value."""
    if given.setdefault(own, value) != value:
        raise ValueError(f"{origin:.80} and {own:.80} disagree; send only {own:.80}")


def _constraints(given: _Fields, own: str) -> Iterator[tuple[str, _Fields]]:
    """Takes out each other field that constrains the output, and yields it in our form."""
    if own != "response_format" and (constraint := given.pop("response_format", None)):
        if not (isinstance(constraint, dict) and "type" in constraint):
            raise ValueError(f"response_format has no type; use {own}")
        yield "response_format", constraint
    for name, kind in _CONSTRAINTS.items():
        if (
            name == "grammar" and isinstance(constraint := given.get(name), dict) and "type" in constraint
        ):  # This is TGI's form.
            yield name, given.pop(name)
        elif (value := given.pop(name, "")) not in ("", []):
            yield name, _constraint(name, kind, value)
    structured = given.pop("structured_outputs", {})
    if not isinstance(structured, dict) or structured.get("structural_tag"):
        raise ValueError(f"this structured_outputs is not supported; use {own}")
    for kind in ("json", "regex", "grammar", "choice"):
        if structured.get(kind) is not None:
            yield (
                f"structured_outputs.{kind}",
                _constraint(f"structured_outputs.{kind}", kind, structured[kind]),
            )
    if structured.get("json_object"):
        yield "structured_outputs.json_object", {"type": "json_object"}


def _constraint(name: str, kind: str, value: object) -> _Fields:
    if (name, value) == ("format", "json"):
        return {"type": "json_object"}
    if kind != "choice":
        return {"type": kind, "value": value}
    if not (isinstance(value, list) and value and all(isinstance(choice, str) for choice in value)):
        raise ValueError(f"{name} must be a list of strings")
    return {"type": "regex", "value": f"({'|'.join(map(re.escape, value))})"}


def _apply_penalty_window(given: _Fields) -> None:
    """Applies llama.cpp's `repeat_last_n`, of which 0 turns penalties off and -1 covers all, as ours do."""
    window = given.pop("repeat_last_n", -1)
    off = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
    if window == 0:
        given |= off
    elif window != -1 and any(given.get(name, value) != value for name, value in off.items()):
        raise ValueError("repeat_last_n may only be 0 or -1: repetition_penalty covers the whole context")
