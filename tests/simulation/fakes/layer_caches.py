"""How a fake shard's layers use their caches. A cache maps each page or slot to what was written there.

A page, or a slot, that is stale or missing changes the layer's output, and so a token.
"""

from typing import NamedTuple

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.plan import MAX_PENDING_TOKENS, PAGE_TOKENS, pages_for
from simulation.fakes.model import key_of, next_state, output_of


class Pools(NamedTuple):
    """The size of each cache group's pool, in the order of `CacheGroup`."""

    pages: int = 0
    window_pages: int = 0
    state_slots: int = 0

    @classmethod
    def of(cls, sizes):
        """Takes them from a `Sizing`, or from a request to a shard."""
        return cls(sizes.pages, sizes.window_pages, sizes.state_slots)

    def group_of(self, layer):
        """Returns the group whose numbers a layer of this profile uses."""
        if layer.state_bytes:
            return CacheGroup.STATE
        return CacheGroup.WINDOW if layer.windowed and self.window_pages else CacheGroup.FULL

    def bytes_of(self, layer):
        return self[self.group_of(layer)] * (layer.state_bytes + PAGE_TOKENS * layer.kv_bytes_per_token)


def run_layer(cache, version, layer, pools, chunk, rows):
    """Runs one chunk's rows through a layer, and returns its outputs."""
    part, position = version.profile.layers[layer], chunk.position
    keys = [key_of(x, version.number, layer, position + index) for index, x in enumerate(rows)]
    group = pools.group_of(part)
    if group is CacheGroup.STATE:
        assert max(chunk.state.source, chunk.state.target) < pools[group], "a slot is outside the pool"
        summaries = _recur(cache, chunk, keys)
    elif part.kv_bytes_per_token:
        pages = chunk.window_pages if group is CacheGroup.WINDOW else chunk.pages
        assert max(pages) < pools[group], "a page is outside the pool"
        table = [None] * (len(chunk.pages) - len(pages)) + list(pages)
        summaries = _attend(cache, table, position, keys, version.profile.window * part.windowed)
    else:
        summaries = keys
    return list(map(output_of, rows, summaries))


def _attend(cache, pages, position, new_keys, window):
    """Stores the keys, and returns for each the sum of those that its token sees."""
    first = max(0, position + 1 - window) // PAGE_TOKENS if window else 0
    pages, position = pages[first:], position - first * PAGE_TOKENS
    keys = [key for page in pages[: pages_for(position)] for key in cache.get(page, ())]
    assert len(keys) >= position, "a chunk starts past the positions that this shard has seen"
    del keys[position:]
    total, sums = sum(keys), []
    for key in new_keys:
        keys.append(key)
        total += key
        sums.append(sum(keys[-window:]) if window else total)
    for number in range(position // PAGE_TOKENS, len(pages)):
        written = keys[number * PAGE_TOKENS : (number + 1) * PAGE_TOKENS]
        cache[pages[number]] = written + cache.get(pages[number], [])[len(written) :]
    return sums


def _recur(cache, chunk, keys):
    """Returns the state after each key. A slot holds a state, and then the keys that are pending."""
    state, *pending = cache.get(chunk.state.source) or [-1] if chunk.position else [0]
    applied, num_pending = chunk.position - chunk.state.position, len(chunk.draft_tokens)
    assert 0 <= applied <= MAX_PENDING_TOKENS >= num_pending, "a chunk has too many pending tokens"
    for key in pending[:applied]:
        state = next_state(state, key)
    states = [state := next_state(state, key) for key in keys]
    cache[chunk.state.target] = [states[-1 - num_pending], *keys[len(keys) - num_pending :]]
    return states
