"""Checks when decoded text is released, and where stop strings end it."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layerline_coordinator.tokenizer.detokenizer import IncrementalDetokenizer
from layerline_coordinator.tokenizer.stop_strings import StopConditions

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def stream(pieces, stop=(), *, strip=False, prefix=False):
    """Returns what each token and then the flush releases, and whether the text stopped."""
    tokenizer = SimpleNamespace(token_bytes=pieces.__getitem__, adds_space_prefix=prefix)
    text = IncrementalDetokenizer(tokenizer, StopConditions(stop), strip_leading_space=strip)
    return [*map(text.push, range(len(pieces))), text.flush()], text.stopped


def test_a_character_is_sent_when_it_is_whole():
    assert stream([b"a\xf0\x9f", b"\xa6", b"\x99b", b"\xc3"]) == (["a", "", "🦙b", "", "\ufffd"], False)


def test_a_possible_stop_is_held_only_as_long_as_it_is_possible():
    assert stream([b"xE", b"N", b"E", b"y", b"EN"], ["END"]) == (["x", "", "EN", "Ey", "", "EN"], False)


def test_nothing_follows_a_stop():
    assert stream([b"xE", b"NDy\xc3", b"z"], ["END"]) == (["x", "", "", ""], True)


CONTROLS = {"<c>": 0, "<d>": 1}


@pytest.mark.parametrize(
    ("stop", "tokens", "expected"),
    [
        ("<c>", [b"a", 1, b"b", 0, b"c"], ("ab", True)),
        ("<c>", [b"a<", b"c>b"], ("a", True)),
        ("\n<c>x", [b"a\n", 0, b"xy"], ("a", True)),
        ("\n<c>x", [b"a\n", 0, b"y", 0, b"\n", 0], ("a\ny\n", False)),
    ],
)
def test_a_stop_may_spell_control_tokens_which_still_have_no_text(stop, tokens, expected):
    tokenizer = SimpleNamespace(token_bytes=lambda token: b"" if token in (0, 1) else token)
    text = IncrementalDetokenizer(
        tokenizer, StopConditions.of([stop], (), CONTROLS, (), kept=False), strip_leading_space=False
    )
    assert ("".join([*map(text.push, tokens), text.flush()]), text.stopped) == expected


def test_an_empty_stop_string_stops_nothing():
    assert stream([b"a"], [""]) == (["a", ""], False)


@pytest.mark.parametrize(
    ("strip", "prefix", "expected"), [(True, True, " a b"), (True, False, "  a b"), (False, True, "  a b")]
)
def test_only_sentencepieces_one_added_space_is_stripped(strip, prefix, expected):
    sent, _ = stream([b"", b"  a", b" b"], strip=strip, prefix=prefix)
    assert "".join(sent) == expected


@seeded
@given(pieces=st.lists(st.binary(max_size=4)))
def test_any_bytes_decode_as_they_would_whole(pieces):
    sent, _ = stream(pieces)
    assert "".join(sent) == b"".join(pieces).decode(errors="replace")


@seeded
@given(
    text=st.text("abé", max_size=20),
    stops=st.lists(st.text("abé", min_size=1, max_size=4), min_size=1, max_size=3),
    cuts=st.lists(st.integers(0, 40)).map(sorted),
)
def test_the_text_ends_at_the_first_stop_wherever_tokens_are_cut(text, stops, cuts):
    expected = (text, False)
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = (text[: end - max(lengths)], True)
            break
    pieces = [text.encode()[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    sent, stopped = stream(pieces, stops)
    assert ("".join(sent), stopped) == expected
