"""The headers of the largest published models, and sparse files that have such a header and no weights."""

from dataclasses import replace
from functools import cache

import gguf

from layerline.convert.families.engram import hash_constants
from layerline.models.ggml_types import BLOCK_SIZES, TensorType
from layerline.models.gguf_header import TensorInfo
from layerline.models.ngram_builder import TABLE
from layerline.sources.split_gguf import numbered
from support.headers import attention, experts, head_sizes, header, hybrid_header, network, norms, routed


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


def gpt_oss_120b():
    """As it is published in GGUF, with MXFP4 experts and the other matrices in Q8_0."""
    keys = head_sizes(64) | {"expert_count": 128, "expert_used_count": 4, "expert_feed_forward_length": 2880}
    keys |= {"attention.sliding_window": 128, "rope.scaling.type": "yarn", "rope.scaling.factor": 32.0}
    keys |= {"rope.scaling.original_context_length": 4096}
    layer = attention(2880, 4096, 512) | experts(2880, 2880, 128) | norms(2880, "post_attention")
    sizes = {"attn_q": 4096, "attn_k": 512, "attn_v": 512, "attn_output": 2880, "ffn_gate_inp": 128}
    layer |= {f"{role}.bias": (size,) for role, size in sizes.items()} | {"attn_sinks": (64,)}
    layer |= {f"ffn_{role}_exps.bias": (128, 2880) for role in ("gate", "up", "down")}
    shapes = quantised(
        header("gpt-oss", (36, 131072, 2880, 2880, 64, 8, 201088), keys, lambda _: layer), "MXFP4"
    )
    biases = {
        name: replace(t, type=TensorType.F32) for name, t in shapes.tensors.items() if name.endswith(".bias")
    }
    return replace(shapes, tensors=shapes.tensors | biases)


def _deepseek4(name, layers, hidden, query_rank, count, width, keys, compression, vocabulary=129280):
    """What V4 and V4.1 share. `compression(i)` gives a layer's further shapes."""
    keys |= head_sizes(512) | {"attention.q_lora_rank": query_rank, "attention.sliding_window": 128}
    keys |= {"attention.output_group_count": 8, "attention.output_lora_rank": 1024}
    keys |= {"attention.indexer.key_length": 128, "attention.indexer.top_k": 512}
    keys |= {"rope.dimension_count": 64, "rope.freq_base": 1e4, "attention.compress_rope_freq_base": 16e4}
    keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0}
    keys |= {"rope.scaling.original_context_length": 65536}
    keys |= {"hyper_connection.count": 4, "hyper_connection.sinkhorn_iterations": 20}
    keys |= {"hyper_connection.epsilon": 1e-6} | routed(count, 6, width, 1.5) | {"expert_gating_func": 4}
    keys |= {f"swiglu_clamp_{kind}": [10.0] * layers for kind in ("exp", "shexp")}
    del keys["leading_dense_block_count"]
    shared = {"attn_q_a": (query_rank, hidden), "attn_q_b": (32768, query_rank), "attn_kv": (512, hidden)}
    shared |= {"attn_output_a": (8192, 4096), "attn_output_b": (hidden, 8192), "attn_sinks": (64,)}
    shared |= norms(hidden, "attn", "ffn") | norms(query_rank, "attn_q_a") | norms(512, "attn_kv_a")
    shared |= (
        experts(hidden, width, count) | network(hidden, width, "_shexp") | {"exp_probs_b.bias": (count,)}
    )
    for role in ("hc_attn", "hc_ffn"):
        shared |= {f"{role}_fn": (24, 4 * hidden), f"{role}_base": (24,), f"{role}_scale": (3,)}
    sizes = (layers, 1 << 20, hidden, width, 64, 1, vocabulary)
    return header(name, sizes, keys, lambda i: shared | compression(i))


def _compressor(role, hidden, size, width):
    return {f"{role}_kv": (width, hidden), f"{role}_gate": (width, hidden), f"{role}_norm": (size,)}


def deepseek_v4_flash(ratios=(0, 0, *(4, 128) * 20, 4), count=256, vocabulary=129280):
    """It has a layer for each of `ratios`, and `count` experts in each."""
    layers = len(ratios)
    keys = {"attention.compress_ratios": [*ratios, 0], "attention.indexer.head_count": 64}
    keys |= {"hash_layer_count": 3, "embedding_length_out": 16384}
    kinds = {0: {}, 128: _compressor("attn_compressor", 4096, 512, 512) | {"attn_compressor_ape": (128, 512)}}
    kinds[4] = _compressor("attn_compressor", 4096, 512, 1024) | _compressor(
        "indexer_compressor", 4096, 128, 256
    )
    kinds[4] |= {"attn_compressor_ape": (4, 1024), "indexer_compressor_ape": (4, 256)}
    kinds[4] |= {"indexer.attn_q_b": (8192, 1024), "indexer.proj": (64, 4096)}
    shapes = _deepseek4(
        "deepseek4", layers, 4096, 1024, count, 2048, keys, lambda i: kinds[ratios[i]], vocabulary
    )
    head = {"fn": (4, 16384), "base": (4,), "scale": (1,)}
    added = [TensorInfo(f"output_hc_{part}.weight", shape, TensorType.F32, 0) for part, shape in head.items()]
    tensors = dict(shapes.tensors)
    for i in range(min(3, layers)):
        added.append(TensorInfo(f"blk.{i}.ffn_gate_tid2eid.weight", (vocabulary, 6), TensorType.I32, 0))
        del tensors[f"blk.{i}.exp_probs_b.bias"]
    return replace(shapes, tensors=tensors | {tensor.name: tensor for tensor in added})


def deepseek_v41_flash():
    kv_sources, index_sources = [2, 8, 14, 20], [2, 8, 14, 20, 24, 28, 32, 36]
    keys = {"attention.compress_ratios": [0, 0, *[2] * 18, *[1] * 20, 0, 0, 0], "hash_layer_count": 0}
    keys |= {"attention.kv_source_layers": kv_sources, "attention.indexer.source_layers": index_sources}
    keys |= {"attention.indexer.head_count": 32, "attention.indexer.candidate_source_layer": 20}
    keys |= {"attention.indexer.candidate_top_k_blocks": 2048, "attention.indexer.candidate_block_size": 8}

    keys |= _hash_keys([1, 14], 4, 256, 16_000_000) | {"engram.pad_token_id": 2}
    keys["engram.token_map"] = [token % 99092 for token in range(129280)]
    engram = {"engram_kv": (25600, 6144), "engram_gate": (4, 5120)}

    def compression(i):
        own = {"indexer.attn_q_b": (4096, 1280), "indexer.proj": (32, 5120)} if i in index_sources else {}
        own |= engram if i in (1, 14) else {}
        if i in kv_sources:
            own |= _compressor("attn_compressor", 5120, 512, 512)
            own |= {"indexer.attn_k": (128, 512), "indexer.k_norm": (128,)}
        return {role: shape for role, shape in own.items() if i < 20 or role != "attn_compressor_gate"}

    shapes = _deepseek4("deepseek41", 40, 5120, 1280, 384, 2304, keys, compression)
    shapes.tensors[TABLE] = TensorInfo(TABLE, (384_006_168 + 384_016_682, 256), TensorType.F16, 0)
    return shapes


@cache
def _hash_constants(count, longest, least_rows):
    return vars(hash_constants([*range(count)], longest, 8, least_rows, 1 << 33))


def _hash_keys(layers, longest, columns, least_rows):
    keys = {"layers": layers, "ngram_size": longest, "heads_per_ngram": 8}
    keys |= _hash_constants(len(layers), longest, least_rows)
    return {f"ple.{key}": value for key, value in keys.items()} | {
        "embedding_length_per_layer_input": columns
    }


def qwen38_flash_next():
    """Its sizes are the defaults in transformers, and the indexer's are assumed."""
    keys = head_sizes(256) | {"rope.dimension_count": 64, "expert_count": 512, "expert_used_count": 10}
    keys |= {"expert_feed_forward_length": 512, "expert_shared_feed_forward_length": 512}
    keys |= {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16}
    keys |= {"ssm.time_step_rank": 32, "ssm.inner_size": 4096, "attention.compress_ratios": [0, 0, 0, 4] * 10}
    keys |= {"hyper_connection.count": 4, "hyper_connection.low_rank": 320, "attention.indexer.top_k": 2048}
    keys |= {"attention.indexer.head_count": 4, "attention.indexer.key_length": 128}
    keys |= _hash_keys([1], 3, 128, 20_000_000) | {"ple.conv_kernel": 4, "ple.eos_token_id": 248044}
    shared = experts(2048, 512, 512) | network(2048, 512, "_shexp") | {"ffn_gate_inp_shexp": (2048,)}
    for role in ("hc_attn", "hc_ffn"):
        shared |= {f"{role}_norm": (8192,), f"{role}_down_inject": (324, 8192), f"{role}_up": (8192, 320)}
    recurrent = {"attn_qkv_gate": (12288, 2048), "ssm_beta_alpha": (64, 2048), "ssm_conv1d": (8192, 4)}
    recurrent |= {"ssm_dt.bias": (32,), "ssm_a": (32,), "ssm_norm": (128,), "ssm_out": (2048, 4096)}
    full = {"attn_q": (8192, 2048), "attn_k": (512, 2048), "attn_v": (512, 2048), "attn_output": (2048, 4096)}
    full |= {"indexer.q_proj": (512, 2048), "indexer.k_proj": (128, 2048)}
    full |= norms(256, "attn_q", "attn_k") | norms(128, "indexer.q", "indexer.k")
    ngrams = {"ple_key": (8192, 2048), "ple_value": (2048, 2048), "ple_conv1d": (8192, 4)}
    ngrams |= {f"ple_norm_{role}": (8192,) for role in ("key", "query", "conv")}

    def layer(i):
        return shared | (full if i % 4 == 3 else recurrent) | (ngrams if i == 1 else {})

    shapes = hybrid_header("qwen4exp", (40, 262144, 2048, 512, 16, 2, 248320), keys, layer)
    del shapes.tensors["output_norm.weight"]
    outer = {"output_hc_norm": (8192,), "output_hc_down": (320, 8192), "output_hc_up": (8192, 320)}
    for role, shape in (outer | {"per_layer_token_embd": (320_001_536, 128)}).items():
        kind = TensorType.F16 if len(shape) > 1 else TensorType.F32
        shapes.tensors[f"{role}.weight"] = TensorInfo(f"{role}.weight", shape, kind, 0)
    return shapes


def quantised(shapes, expert_type, other_type="Q8_0", **by_role):
    """Gives the routed experts one type and other matrices another. Routers and the like are float32."""

    def retyped(tensor):
        role = tensor.name.split(".")[-2]
        if tensor.type != TensorType.F16:
            return tensor
        name = by_role.get(role) or (expert_type if role.endswith("_exps") else other_type)
        kind = TensorType["F32" if role.endswith(("ffn_gate_inp", "_fn", "_ape")) else name]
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
