"""Small seeded GGUF files, written with the `gguf` package alone."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

TOKENS = [*sorted(ByteLevel.alphabet()), "ab", "<end>"]
END = len(TOKENS) - 1
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def write_tiny_model(
    path, *, layers=4, hidden=64, context=512, tied=True, seed=0, edit=None, architecture="llama"
):
    """`edit(writer, tensors)` may change the metadata or the float32 tensors before they are written."""
    rng = np.random.default_rng(seed)
    heads, kv_heads = hidden // 16, 2
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(layers)
    writer.add_context_length(context)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(96)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(TOKENS)
    writer.add_token_merges(["a b"])
    writer.add_token_types([gguf.TokenType.NORMAL] * END + [gguf.TokenType.CONTROL])
    writer.add_eos_token_id(END)
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)

    shapes = {"token_embd": (len(TOKENS), hidden), "output_norm": (hidden,)}
    if not tied:
        shapes["output"] = (len(TOKENS), hidden)
    for layer in range(layers):
        roles = {"attn_norm": (hidden,), "ffn_norm": (hidden,), "ffn_down": (hidden, 96)}
        roles |= dict.fromkeys(["attn_q", "attn_output"], (hidden, hidden))
        roles |= dict.fromkeys(["attn_k", "attn_v"], (16 * kv_heads, hidden))
        roles |= dict.fromkeys(["ffn_gate", "ffn_up"], (96, hidden))
        shapes |= {f"blk.{layer}.{role}": shape for role, shape in roles.items()}
    tensors = {
        f"{name}.weight": (
            1.5 * rng.standard_normal(shape) / shape[-1] ** 0.5
            if len(shape) == 2
            else rng.uniform(0.5, 1.5, shape)
        ).astype(np.float32)
        for name, shape in shapes.items()
    }
    if edit:
        edit(writer, tensors)
    for name, values in tensors.items():
        kind = Type.Q8_0 if values.ndim == 2 and np.isfinite(values).all() else Type.F32
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    _finish(writer)
    return path


def write_with_draft(folder, *, layers=24, **options):
    """A model that is mostly sure of its next token, and a draft that often agrees: its first two layers."""

    def edit(_, tensors):
        tensors["output_norm.weight"] *= 8
        for layer in range(2, layers):
            for role in ("attn_output", "ffn_down"):
                if (name := f"blk.{layer}.{role}.weight") in tensors:
                    tensors[name] *= 0.03

    return [
        write_tiny_model(folder / f"{name}.gguf", layers=count, tied=False, edit=edit, **options)
        for name, count in [("target", layers), ("draft", 2)]
    ]


def other_vocabulary(writer, _):
    """An `edit` that exchanges two token ids."""
    del writer.kv_data[0]["tokenizer.ggml.tokens"]
    writer.add_token_list([TOKENS[1], TOKENS[0], *TOKENS[2:]])


def rewrite(source, target, edit=None):
    """A float32 copy of a GGUF. `edit(metadata, tensors)` may change either dictionary."""
    reader = gguf.GGUFReader(source)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    metadata = {key: field.contents() for key, field in fields.items()}
    tensors = {
        t.name: t.data if t.tensor_type == Type.I32 else gguf.dequantize(t.data, t.tensor_type)
        for t in reader.tensors
    }
    if edit:
        edit(metadata, tensors)
    writer = gguf.GGUFWriter(target, metadata.pop("general.architecture"))
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        is_alike = key in fields and (len(fields[key].types) > 1) == isinstance(value, list)
        writer.add_key_value(key, value, *(fields[key].types if is_alike else [kind]))
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    _finish(writer)
    return target


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
