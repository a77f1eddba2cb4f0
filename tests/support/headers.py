"""Headers with published models' shapes, and no file."""

from dataclasses import replace

from gguf import GGMLQuantizationType as Type

from layerline.models.gguf_header import Header, TensorInfo


def header(name, sizes, keys, layer, rest=("output",)):
    """`layer(i)` gives a layer's shapes. Tensors are weights unless they are named as biases."""
    layers, context, hidden, feed_forward, heads, kv_heads, vocabulary = sizes
    keys = {
        "block_count": layers,
        "context_length": context,
        "embedding_length": hidden,
        "feed_forward_length": feed_forward,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
    } | keys
    shapes = {"token_embd": (vocabulary, hidden), "output_norm": (hidden,)}
    shapes |= {role: (vocabulary, hidden) if role == "output" else (48,) for role in rest}
    shapes |= {f"blk.{i}.{role}": shape for i in range(layers) for role, shape in layer(i).items()}
    names = {role if role.endswith(".bias") else f"{role}.weight": shape for role, shape in shapes.items()}
    return Header(
        {"general.architecture": name, "general.file_type": 1, "quantize.imatrix.file": "imatrix.dat"}
        | {f"{name}.{key}": value for key, value in keys.items()},
        {n: TensorInfo(n, shape, Type.F16 if len(shape) > 1 else Type.F32, 0) for n, shape in names.items()},
    )


def hybrid_header(*arguments):
    """`ssm_a` and `ssm_d` are not named as weights, and the small tensors are float32."""
    file = header(*arguments)
    for name in [name for name in file.tensors if name.endswith(("ssm_a.weight", "ssm_d.weight"))]:
        bare = name.removesuffix(".weight")
        file.tensors[bare] = replace(file.tensors.pop(name), name=bare, type=Type.F32)
    return file


def attention(hidden, queries, keys):
    matrices = {"attn_q": (queries, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    return matrices | {"attn_output": (hidden, queries), "attn_norm": (hidden,)}


def network(hidden, width, suffix="", *stack):
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return {f"ffn_{role}{suffix}": (*stack, *shape) for role, shape in shapes.items()}


def experts(hidden, width, count):
    return network(hidden, width, "_exps", count) | {"ffn_gate_inp": (count, hidden)}


def norms(width, *roles):
    return {f"{role}_norm": (width,) for role in roles}


def head_sizes(key, value=None):
    return {"attention.key_length": key, "attention.value_length": value or key}


def routed(count, used, width, scale):
    keys = {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width}
    keys |= {"expert_group_count": 1, "expert_group_used_count": 1, "expert_gating_func": 2}
    keys |= {"expert_shared_count": 1, "leading_dense_block_count": 1}
    return keys | {"expert_weights_scale": scale, "expert_weights_norm": True}
