"""The prefix cache. A full page is named by a digest of every token up to its end, and shared by that name.

Nothing writes to such a page again, so sharing needs no copy. The digest starts from the sequence's key and
salt, so that no page of another key or salt can be found. Only an import may name pages for all keys.
"""

import hashlib
import json
from array import array
from itertools import takewhile
from operator import eq

from layerline.protocol.plan import PAGE_TOKENS
from layerline_coordinator.kv_cache.page_pool import PagePool
from layerline_coordinator.sequence.sequence import Sequence


def find_cached_pages(table: PagePool, sequence: Sequence) -> list[int]:
    """Those that hold the sequence's next tokens. Its last is left out, as that one must yield logits."""
    pages: list[int] = []
    if sequence.may_skip_cached and sequence.num_scheduled_tokens == sequence.num_computed_tokens:
        for index in range(
            sequence.num_scheduled_tokens // PAGE_TOKENS, (len(sequence.tokens) - 1) // PAGE_TOKENS
        ):
            if (page := table.find(_prefix_hash(sequence, index))) is None:
                page = table.find(_prefix_hash_in(None, sequence, index))
            if page is None:
                break
            pages.append(page)
    return pages


def adopt_cached_pages(table: PagePool, sequence: Sequence, known: list[int]) -> None:
    """Skips the tokens of `known_pages`, which take the place of any pages that the sequence had for them."""
    if not known:
        return
    first = sequence.num_scheduled_tokens // PAGE_TOKENS
    end = first + len(known)
    table.share(known)
    table.free(sequence.pages[first:end])
    sequence.pages[first:end] = known
    _skip_to(sequence, end * PAGE_TOKENS)


def copy_tail_page(table: PagePool, sequence: Sequence) -> dict[int, int]:
    """After `adopt`, skips what an imported state's last page holds. Returns the copy to make of that page.

    The sequence will write to it. If it took the page itself, the next to come could tell that it had.
    """
    index = len(sequence.pages)
    own = sequence.tokens[index * PAGE_TOKENS : min((index + 1) * PAGE_TOKENS, len(sequence.tokens) - 1)]
    if not (sequence.may_skip_cached and own):
        return {}
    fitting, before = [], (_prefix_hash(sequence, index - 1), _prefix_hash_in(None, sequence, index - 1))
    for page, saved in (tail for name in before for tail in table.tails_after(name)):
        # Its last token may have merged with the text that follows.
        if (length := common_length(saved, own)) >= max(1, min(len(saved), len(own)) - 1):
            fitting.append((length, page))
    if not fitting:
        return {}
    length, page = max(fitting)
    sequence.pages += table.allocate(1)
    _skip_to(sequence, index * PAGE_TOKENS + length)
    return {page: sequence.pages[-1]}


def without_duplicate_prefills(table: PagePool, prompts: list[Sequence]) -> list[Sequence]:
    """Lets each adopt what is known by now, and leaves out those whose next page an earlier one will fill."""
    claimed, others = set(), []
    for sequence in prompts:
        adopt_cached_pages(table, sequence, find_cached_pages(table, sequence))
        index = sequence.num_computed_tokens // PAGE_TOKENS
        if sequence.may_skip_cached and index < (len(sequence.tokens) - 1) // PAGE_TOKENS:
            name = _prefix_hash(sequence, index)
            if name in claimed and sequence.num_scheduled_tokens == sequence.num_computed_tokens:
                continue
            claimed.add(name)
        others.append(sequence)
    return others


def cache_full_pages(table: PagePool, sequence: Sequence) -> None:
    """Names the pages that the sequence has filled since the last call."""
    if (
        sequence.uses_prefix_cache
        and (full := sequence.num_computed_tokens // PAGE_TOKENS) > sequence.num_hashed_pages
    ):
        for index in range(sequence.num_hashed_pages, full):
            table.name(sequence.pages[index], _prefix_hash(sequence, index))
        sequence.num_hashed_pages = full


def cache_tail_page(table: PagePool, sequence: Sequence) -> None:
    """After `offer`, for an imported state: its last page counts too, although it is not full."""
    index = (sequence.num_computed_tokens - 1) // PAGE_TOKENS
    before, tokens = (
        _prefix_hash(sequence, index - 1),
        sequence.tokens[index * PAGE_TOKENS : sequence.num_computed_tokens],
    )
    table.name(sequence.pages[index], _digest(before, tokens))
    table.mark_tail(before, _digest(before, tokens), tokens)


def cache_scope(sequence: Sequence) -> bytes:
    """Returns the same bytes for sequences that may share KV, and only for those."""
    return _prefix_hash(sequence, -1) if sequence.uses_prefix_cache else sequence.private_scope


def common_length(one: list[int], other: list[int]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


def _skip_to(sequence: Sequence, position: int) -> None:
    if (
        sequence.num_scheduled_tokens >= sequence.max_computed_tokens
    ):  # or else it only gets back what it had before a preemption
        sequence.num_cached_tokens += position - sequence.num_scheduled_tokens
    sequence.num_scheduled_tokens = sequence.num_computed_tokens = position
    sequence.max_computed_tokens = max(sequence.max_computed_tokens, position)


def _prefix_hash(sequence: Sequence, index: int) -> bytes:
    """The name under which the sequence offers that page."""
    return _prefix_hash_in(None if sequence.for_all_clients else sequence.client, sequence, index)


def _prefix_hash_in(client: str | None, sequence: Sequence, index: int) -> bytes:
    """The page's name in a client's cache, or with None in that of all. Index -1 names the cache itself."""
    if (names := sequence.prefix_hashes.get(client)) is None:
        # Another hash than the pages', so that no salt can be made to pass for a page.
        root = hashlib.sha3_256(json.dumps([client, sequence.cache_salt]).encode()).digest()
        names = sequence.prefix_hashes[client] = [root]
    while len(names) <= index + 1:
        start = (len(names) - 1) * PAGE_TOKENS
        names.append(_digest(names[-1], sequence.tokens[start : start + PAGE_TOKENS]))
    return names[index + 1]


def _digest(before: bytes, tokens: list[int]) -> bytes:
    return hashlib.sha256(before + array("I", tokens).tobytes()).digest()
