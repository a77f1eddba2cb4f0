"""The headers of the largest published models, and sparse files that have such a header and no weights."""

from dataclasses import replace

import gguf

from layerline.models.ggml_types import BLOCK_SIZES, TensorType
from layerline.sources.split_gguf import numbered
from support.headers import experts, head_sizes, header, network, norms, routed


def kimi_k2():
    keys = head_sizes(576, 512) | routed(384, 8, 2048, 2.827) | {"rope.dimension_count": 64}
    keys |= {"attention.key_length_mla": 192, "attention.value_length_mla": 128}
    keys |= {"attention.q_lora_rank": 1536, "attention.kv_lora_rank": 512}
    keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0}
    keys |= {"rope.scaling.original_context_length": 4096, "rope.scaling.yarn_log_multiplier": 0.1}
    shared = {"attn_q_a": (1536, 7168), "attn_q_b": (12288, 1536), "attn_kv_a_mqa": (576, 7168)}
    shared |= {"attn_k_b": (64, 512, 128), "attn_v_b": (64, 128, 512), "attn_output": (7168, 8192)}
    shared |= norms(7168, "attn", "ffn") | norms(1536, "attn_q_a") | norms(512, "attn_kv_a")
    sparse = experts(7168, 2048, 384) | network(7168, 2048, "_shexp") | {"exp_probs_b.bias": (384,)}
    sizes = (61, 131072, 7168, 18432, 64, 1, 163840)
    return header("deepseek2", sizes, keys, lambda i: shared | (sparse if i else network(7168, 18432)))


def quantised(shapes, expert_type, other_type="Q8_0", **by_role):
    """Gives the routed experts one type and the other matrices another. Routers stay in float32."""

    def retyped(tensor):
        role = tensor.name.split(".")[-2]
        if tensor.type != TensorType.F16:
            return tensor
        name = by_role.get(role) or (expert_type if role.endswith("_exps") else other_type)
        kind = TensorType["F32" if role == "ffn_gate_inp" else name]
        return replace(tensor, type=TensorType.Q8_0 if tensor.columns % BLOCK_SIZES[kind][0] else kind)

    return replace(shapes, tensors={name: retyped(tensor) for name, tensor in shapes.tensors.items()})


def write_hollow(path, shapes, parts=1):
    """Returns the paths of the parts, among which the tensors are dealt out in order."""
    path.parent.mkdir(parents=True, exist_ok=True)
    paths, tensors = [path.with_name(name) for name in numbered(path.name, parts)], [*shapes.tensors.values()]
    for number, part in enumerate(paths):
        writer = gguf.GGUFWriter(part, shapes.metadata["general.architecture"])
        keys = {} if number else shapes.metadata
        if parts > 1:
            keys = keys | {"split.no": number, "split.count": parts, "split.tensors.count": len(tensors)}
        for key in sorted(keys.keys() - {"general.architecture"}):
            writer.add_key_value(key, keys[key], gguf.GGUFValueType.get_type(keys[key]))
        own = tensors[number * len(tensors) // parts : (number + 1) * len(tensors) // parts]
        for tensor in own:
            writer.add_tensor_info(tensor.name, tensor.shape, None, tensor.size, tensor.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        sizes = [part.stat().st_size, *(tensor.size for tensor in own)]
        with part.open("ab") as file:
            file.truncate(sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes))
    return paths
