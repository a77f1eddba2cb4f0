"""What a model asks of the machine for each token, from its GGUF header."""

from dataclasses import dataclass

from layerline.models.gguf_header import read_header

_KV_VALUE_BYTES = 2


@dataclass(frozen=True)
class Workload:
    """The weights and bytes that one token of a model touches."""

    layer_weights: float  # that one token is multiplied by
    prefill_weights: float  # the same without the last layers that share KV, which a prompt's tokens skip
    head_weights: int
    weight_bytes: float  # that one token reads
    kv_bytes: int  # for each earlier position

    @classmethod
    def of(cls, path):
        with path.open("rb") as file:
            header = read_header(file, path.stat().st_size, vocabulary=False)
        metadata, tensors = header.metadata, header.tensors
        family = metadata["general.architecture"]
        used = metadata.get(f"{family}.expert_used_count", 1) / metadata.get(f"{family}.expert_count", 1)
        shares = [
            (tensor, used if "_exps." in name else 1)
            for name, tensor in tensors.items()
            if name.startswith("blk.") and len(tensor.shape) > 1
        ]
        head = tensors.get("output.weight") or tensors["token_embd.weight"]
        kv = [tensor for tensor, _ in shares if tensor.name.endswith(("attn_k.weight", "attn_v.weight"))]
        caching = metadata[f"{family}.block_count"] - metadata.get(f"{family}.attention.shared_kv_layers", 0)
        weights = [
            (int(tensor.name.split(".")[1]), tensor.rows * tensor.columns * share) for tensor, share in shares
        ]
        return cls(
            sum(count for _, count in weights),
            sum(count for layer, count in weights if layer < caching),
            head.rows * head.columns,
            sum(tensor.size * share for tensor, share in shares) + head.size,
            sum(tensor.rows for tensor in kv) * _KV_VALUE_BYTES,
        )

    def gigamacs(self, rate, *, sampling):
        """Products with weights only: attention's are not counted."""
        return rate * (self.layer_weights + self.head_weights if sampling else self.prefill_weights) / 1e9

    def gigabytes(self, rate, *, batch, position):
        """The least that decoding can read: the weights once for the whole batch, and each token's KV."""
        return rate * (self.weight_bytes / batch + position * self.kv_bytes) / 1e9
