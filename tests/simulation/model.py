"""A model whose arithmetic is hashing, so that any wrong, missing or stale KV changes the token."""

from dataclasses import dataclass

from layerline.models.profile import ModelProfile, PartProfile
from layerline.protocol.model_location import ModelLocation

MIB = 1 << 20
LAYER_BYTES = 100 * MIB
VOCABULARY = 500
STOP_TOKEN = 0


def profile(layers, context, kv_bytes_per_token, tied=False):
    return ModelProfile(
        architecture="llama",
        context=context,
        hidden=64,
        feed_forward=128,
        attention_width=192,
        vocabulary=VOCABULARY,
        embedding_bytes=30 * MIB,
        layers=(PartProfile(weight_bytes=LAYER_BYTES, macs=1000, kv_bytes_per_token=kv_bytes_per_token),)
        * layers,
        head=PartProfile(weight_bytes=30 * MIB, macs=1000),
        tied=tied,
    )


@dataclass(frozen=True)
class Release:
    """One revision. Its number is its weights."""

    number: int
    profile: ModelProfile
    flaw: str = ""  # unsupported, unreadable, stalls, kills or not-finite

    @property
    def location(self):
        return ModelLocation(name=f"model-{self.number}", content=str(self.number), url="", size=0)


def key_of(x, weights, layer, position):
    return hash((x, weights, layer, position))


def output_of(x, sum_of_keys):
    return hash((x, sum_of_keys))


def token_of(x, seed, position):
    """With an odd seed it mostly repeats itself, so that guesses come true."""
    drawn = hash((x, seed, position))
    return refrain(seed, position) if seed % 2 and drawn % 7 else drawn % VOCABULARY


def refrain(seed, position):
    return 1 + hash((seed, position % 3)) % (VOCABULARY - 1)


def answer(release, prompt, seed, most):
    """What one undisturbed machine would say. It knows nothing of pages, steps or shards."""
    layers = len(release.profile.layers)
    tokens, sums = list(prompt), [0] * layers
    for position, x in enumerate(tokens):
        for layer in range(layers):
            sums[layer] += key_of(x, release.number, layer, position)
            x = output_of(x, sums[layer])
        if position + 1 == len(tokens):
            tokens.append(token_of(x, seed, position + 1))
            if tokens[-1] == STOP_TOKEN or len(tokens) == len(prompt) + most:
                break
    return tokens[len(prompt) :]
