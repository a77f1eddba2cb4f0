"""Lets sequences that start with the same tokens share the pages that hold them.

A full page's prefix hash covers every token up to its end. Nothing writes to such a page again, so sharing
needs no copy. The hash starts from the sequence's client and salt, so that no page of another client or salt
can be found. Only an import may cache pages for all clients.
"""

import hashlib
import json
from array import array
from bisect import bisect_left
from itertools import takewhile
from operator import eq

from layerline.protocol.plan import PAGE_TOKENS
from layerline_coordinator.kv_cache.page_pool import PagePool
from layerline_coordinator.sequence.sequence import Sequence


def find_page(pool: PagePool, sequence: Sequence, index: int) -> int | None:
    """Returns the cached page that the sequence may use as its page of that index."""
    page = pool.find(page_hash(sequence, index))
    return pool.find(_prefix_hash_in(None, sequence, index)) if page is None else page


def find_cached_pages(pool: PagePool, sequence: Sequence, limit: int) -> list[int]:
    """Returns the cached pages that hold the sequence's next tokens, up to the page of index `limit`.

    The sequence's last token is left out, because it must be computed to yield logits.
    """
    pages: list[int] = []
    if sequence.may_skip_cached and sequence.num_scheduled_tokens == sequence.num_computed_tokens:
        end = min(limit, (len(sequence.tokens) - 1) // PAGE_TOKENS)
        for index in range(sequence.num_scheduled_tokens // PAGE_TOKENS, end):
            if (page := find_page(pool, sequence, index)) is None:
                break
            pages.append(page)
    return pages


def adopt_cached_pages(pool: PagePool, sequence: Sequence, hits: list[int]) -> None:
    """Gives the sequence the result of `find_cached_pages`, and skips those tokens.

    Any pages that the sequence had for them are freed.
    """
    if not hits:
        return
    first = sequence.num_scheduled_tokens // PAGE_TOKENS
    end = first + len(hits)
    pool.share(hits)
    pool.free(sequence.pages[first:end])
    sequence.pages[first:end] = hits
    sequence.outdate_pages(first)
    _skip_to(sequence, end * PAGE_TOKENS)


def copy_tail_page(pool: PagePool, sequence: Sequence) -> dict[int, int]:
    """Skips the tokens that the last page of an imported conversation holds, after `adopt_cached_pages`.

    Returns the copy that the shards must make of that page, since the sequence will write to it. If the
    sequence took the page itself, a later request could tell that it had.
    """
    index = len(sequence.pages)
    own = sequence.tokens[index * PAGE_TOKENS : min((index + 1) * PAGE_TOKENS, len(sequence.tokens) - 1)]
    if not (sequence.may_skip_cached and own):
        return {}
    fitting, parent = [], (page_hash(sequence, index - 1), _prefix_hash_in(None, sequence, index - 1))
    for page, saved in (tail for prefix_hash in parent for tail in pool.tails_after(prefix_hash)):
        # The tail's last token may have merged with the text that follows, so it need not match.
        if (length := common_length(saved, own)) >= max(1, min(len(saved), len(own)) - 1):
            fitting.append((length, page))
    if not fitting:
        return {}
    length, page = max(fitting)
    sequence.pages += pool.allocate(1)
    _skip_to(sequence, index * PAGE_TOKENS + length)
    return {page: sequence.pages[-1]}


def without_duplicate_prefills(pool: PagePool, prompts: list[Sequence]) -> list[Sequence]:
    """Returns the prompts to prefill now, after letting each adopt the pages that are cached by now.

    A prompt is left out if an earlier one is about to fill its next page, which it can then share.
    """
    claimed, others = set(), []
    for sequence in prompts:
        adopt_cached_pages(pool, sequence, find_cached_pages(pool, sequence, len(sequence.pages)))
        index = sequence.num_computed_tokens // PAGE_TOKENS
        if sequence.may_skip_cached and index < (len(sequence.tokens) - 1) // PAGE_TOKENS:
            prefix_hash = page_hash(sequence, index)
            if prefix_hash in claimed and sequence.num_scheduled_tokens == sequence.num_computed_tokens:
                continue
            claimed.add(prefix_hash)
        others.append(sequence)
    return others


def cache_tail_page(pool: PagePool, sequence: Sequence) -> None:
    """Caches an imported conversation's last page although it is not full, after its full ones."""
    index = (sequence.num_computed_tokens - 1) // PAGE_TOKENS
    parent = page_hash(sequence, index - 1)
    tokens = sequence.tokens[index * PAGE_TOKENS : sequence.num_computed_tokens]
    pool.set_hash(sequence.pages[index], _digest(parent, tokens))
    pool.mark_tail(parent, _digest(parent, tokens), tokens)


def cache_scope(sequence: Sequence) -> bytes:
    """Returns the same bytes for sequences that may share KV, and only for those."""
    return page_hash(sequence, -1) if sequence.uses_prefix_cache else sequence.private_scope


def common_length(one: list[int], other: list[int]) -> int:
    """Returns the length of the longest common prefix."""
    return sum(takewhile(bool, map(eq, one, other)))


def common_pages(one: Sequence, other: Sequence, above: int, limit: int) -> int:
    """Returns how many pages two sequences could share of their first `limit` tokens.

    It returns 0 unless those have more than `above` tokens. Both numbers must be at the end of a page.
    """

    def differs(index: int) -> bool:
        return page_hash(one, index) != page_hash(other, index)

    if differs(first := above // PAGE_TOKENS):
        return 0
    return bisect_left(range(limit // PAGE_TOKENS), True, first + 1, key=differs)


def page_hash(sequence: Sequence, index: int) -> bytes:
    """Returns the hash under which the sequence caches its page of that index."""
    return _prefix_hash_in(None if sequence.for_all_clients else sequence.client, sequence, index)


def _skip_to(sequence: Sequence, position: int) -> None:
    """Counts the sequence's tokens up to `position` as computed."""
    # Tokens that it merely gets back after a preemption do not count as cache hits.
    if sequence.num_scheduled_tokens >= sequence.max_computed_tokens:
        sequence.num_cached_tokens += position - sequence.num_scheduled_tokens
    sequence.num_scheduled_tokens = sequence.num_computed_tokens = position
    sequence.max_computed_tokens = max(sequence.max_computed_tokens, position)


def _prefix_hash_in(client: str | None, sequence: Sequence, index: int) -> bytes:
    """Returns a page's hash in a client's cache, or with None in the cache of all clients.

    Index -1 gives the root, which identifies the cache itself.
    """
    if (hashes := sequence.prefix_hashes.get(client)) is None:
        # The root uses another hash function than the pages, so that no salt can be made to pass for a page.
        root = hashlib.sha3_256(json.dumps([client, sequence.cache_salt]).encode()).digest()
        hashes = sequence.prefix_hashes[client] = [root]
    while len(hashes) <= index + 1:
        start = (len(hashes) - 1) * PAGE_TOKENS
        hashes.append(_digest(hashes[-1], sequence.tokens[start : start + PAGE_TOKENS]))
    return hashes[index + 1]


def _digest(parent: bytes, tokens: list[int]) -> bytes:
    return hashlib.sha256(parent + array("I", tokens).tobytes()).digest()
