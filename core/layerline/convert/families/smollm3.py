"""SmolLM3."""

from layerline.convert.families.base import FamilyConfig
from layerline.convert.families.llama import Llama
from layerline.convert.json_files import unsupported
from layerline.convert.rope import Count, Positive
from layerline.models.architectures.smollm3 import NO_ROPE_PERIOD


class SmolLM3(Llama):
    """SmolLM3. A GGUF has no key for the layers that lack RoPE, so they must be the usual ones."""

    architecture = "smollm3"
    rope_kinds = FamilyConfig.rope_kinds
    only_values = FamilyConfig.only_values | {"use_sliding_window": (False,)}

    num_key_value_heads: Count | None = 4
    rope_theta: Positive = 2e6
    tie_word_embeddings: bool = True
    no_rope_layers: list[int] | None = None  # despite its name, 1 for each layer that has RoPE
    no_rope_layer_interval: Count = NO_ROPE_PERIOD
    layer_types: list[str] | None = None

    def check(self) -> None:
        super().check()
        usual, given = (
            [(i + 1) % period > 0 for i in range(self.num_hidden_layers)]
            for period in (NO_ROPE_PERIOD, self.no_rope_layer_interval)
        )
        if list(map(bool, self.no_rope_layers or given))[: len(usual)] != usual:
            raise unsupported("smollm3 has no RoPE in every fourth layer, and its no_rope_layers are others")
        if set(self.layer_types or ()) - {"full_attention"}:
            raise unsupported("smollm3 has no sliding window, and its layer_types name one")
