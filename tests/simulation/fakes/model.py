"""A model whose arithmetic is hashing, so that any wrong, missing or stale cache changes the token."""

from dataclasses import dataclass
from itertools import cycle, islice

from layerline.models.profile import ModelProfile, PartProfile
from layerline.protocol.model_location import ModelLocation

MIB = 1 << 20
LAYER_BYTES = 100 * MIB
VOCABULARY = 500
STOP_TOKEN = 0
# A version can have an unknown architecture, a file that has changed, a load that never ends, a load that
# kills the shard, or logits that are not finite.
FLAWS = ("unsupported", "unreadable", "stalls", "kills", "not-finite")
# A model's layers repeat a pattern of full attention, windows, recurrent state, and layers with no cache.
KINDS = {"full": "f", "windowed": "wf", "hybrid": "rfr-", "mixed": "rwf"}


def profile(layers, context, kv_bytes_per_token, tied=False, kind="full", window=12):
    """Returns what the planner knows of a model with this many layers of 100 MiB, of one of `KINDS`."""
    caches = {
        "f": {"kv_bytes_per_token": kv_bytes_per_token},
        "w": {"kv_bytes_per_token": kv_bytes_per_token, "windowed": True},
        "r": {"state_bytes": 8 * kv_bytes_per_token},
        "-": {},
    }
    parts = [PartProfile(weight_bytes=LAYER_BYTES, macs=1000, **caches[letter]) for letter in KINDS[kind]]
    return ModelProfile(
        architecture="llama",
        context=context,
        hidden=64,
        feed_forward=128,
        attention_width=192,
        vocabulary=VOCABULARY,
        embedding_bytes=30 * MIB,
        layers=tuple(islice(cycle(parts), layers)),
        head=PartProfile(weight_bytes=30 * MIB, macs=1000),
        tied=tied,
        window=window * ("w" in KINDS[kind]),
    )


@dataclass(frozen=True)
class ModelVersion:
    """One version of the model. Its number stands for its weights."""

    number: int
    profile: ModelProfile
    flaw: str = ""  # It is empty, or one of `FLAWS`.

    @property
    def uri(self):
        return f"hf://simulation/model-{self.number}"

    @property
    def content(self):
        return str(self.number)

    def location(self, url):
        return ModelLocation(name=f"model-{self.number}", content=self.content, url=url, size=0)


def key_of(x, weights, layer, position):
    """Returns what a layer writes to the KV cache for its input `x`."""
    return hash((x, weights, layer, position))


def next_state(state, key):
    """Returns a recurrent layer's state after one more token."""
    return hash((state, key, 1))


def output_of(x, summary):
    """Returns a layer's output. `summary` is its state, or the sum of the keys that the token sees."""
    return hash((x, summary))


def token_of(x, seed, position):
    """Samples a token. For an odd seed the output mostly repeats itself, so that drafts are accepted."""
    drawn = hash((x, seed, position))
    return repeated_token(seed, position) if seed % 2 and drawn % 7 else drawn % VOCABULARY


def penalized(x, tokens):
    """Returns the last layer's output under a penalty, which depends on which tokens have been seen."""
    return hash((x, frozenset(tokens)))


def repeated_token(seed, position):
    """Returns the token that a repeating output has at a position, which the draft model proposes."""
    return 1 + hash((seed, position % 3)) % (VOCABULARY - 1)


def expected_output(version, prompt, seed, max_tokens, penalty=False):
    """Returns what one undisturbed machine would generate. It knows nothing of pages, steps or shards."""
    parts, window = version.profile.layers, version.profile.window
    tokens, summaries, keys = list(prompt), [0] * len(parts), [[] for _ in parts]
    for position, x in enumerate(tokens):
        for layer, part in enumerate(parts):
            key = key_of(x, version.number, layer, position)
            if part.state_bytes:
                summaries[layer] = next_state(summaries[layer], key)
            elif part.windowed:
                keys[layer].append(key)
                summaries[layer] = sum(keys[layer][-window:])
            else:
                summaries[layer] = key + summaries[layer] * bool(part.kv_bytes_per_token)
            x = output_of(x, summaries[layer])
        if position + 1 == len(tokens):
            tokens.append(token_of(penalized(x, tokens) if penalty else x, seed, position + 1))
            if tokens[-1] == STOP_TOKEN or len(tokens) == len(prompt) + max_tokens:
                break
    return tokens[len(prompt) :]
