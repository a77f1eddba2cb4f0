import hashlib
import json
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers.convert_slow_tokenizer import TikTokenConverter

from layerline.convert.conversion import CONVERTER_VERSION, check_convertible, convert
from layerline.errors import LayerlineError
from layerline.models.gguf_header import read_header
from layerline_coordinator.tokenizer.tokenizer import Tokenizer
from support import models
from support.checkpoints import TEXT, save_sentencepiece
from support.requirements import llama_cpp

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def save_tiny(folder, family="Llama", dtype=torch.float32, shard_size="1GB", **changes):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=352, num_hidden_layers=2, initializer_range=0.2, **sizes | changes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder, max_shard_size=shard_size)
    save_sentencepiece(folder)
    return folder


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tiny(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "model")


def converted(folder, quantization="F16", **options):
    target = folder / "out" / "model.gguf"
    convert(folder, target, quantization, name="tiny", **options)
    return target


def header(path):
    with path.open("rb") as file:
        return read_header(file, path.stat().st_size)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: t.clone() for name, t in tensors.items() if t is not None}, folder / "model.safetensors")


def run_llama_cpp(path, scratch):
    """Its token ids for the text, and its logits after them."""
    options = ["-t", "1", "-c", "256", "--no-warmup", "--save-logits", "--logits-output-dir", scratch]
    subprocess.run(
        [llama_cpp("llama-debug"), "-m", path, "-p", TEXT, *options], check=True, capture_output=True
    )
    ids = np.fromfile(scratch / f"llamacpp-{path.stem}-tokens.bin", np.int32)
    return ids.tolist(), np.fromfile(scratch / f"llamacpp-{path.stem}.bin", np.float32)


def run_transformers(folder):
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return ids, model(torch.tensor([ids])).logits[0, -1].numpy()


def relative_error(actual, expected):
    return np.std(actual - expected) / np.std(expected)


@pytest.fixture(scope="module")
def smollm_answer():
    return run_transformers(models.original("135M"))


@pytest.mark.parametrize(("quantization", "tolerance"), [("F16", 0.005), ("Q8_0", 0.08), ("Q4_0", 0.4)])
def test_llama_cpp_runs_smollm_as_transformers_does(quantization, tolerance, smollm_answer, tmp_path):
    ids, logits = run_llama_cpp(models.converted("135M", quantization), tmp_path)
    assert ids == smollm_answer[0]
    assert relative_error(logits, smollm_answer[1]) < tolerance


@pytest.mark.parametrize(
    "options",
    [
        {"shard_size": "100KB"},
        {"tie_word_embeddings": True, "dtype": torch.bfloat16},
        {"head_dim": 32, "num_key_value_heads": 4, "dtype": torch.float16, "rms_norm_eps": 0.01},
        {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
        {"family": "Mistral", "sliding_window": None},
    ],
    ids=["several files", "tied", "wide heads", "llama3 rope", "linear rope", "mistral"],
)
def test_llama_cpp_runs_tiny_models_as_transformers_does(options, tmp_path):
    folder = save_tiny(tmp_path / "model", **options)
    expected_ids, expected = run_transformers(folder)
    path = converted(folder)
    ids, logits = run_llama_cpp(path, tmp_path)
    assert ids == expected_ids
    assert relative_error(logits, expected) < 0.02
    assert ("output.weight" in header(path).tensors) != options.get("tie_word_embeddings", False)


def test_older_configs_spell_rope_differently(tiny):
    edit(tiny / "config.json", rope_parameters={"rope_type": "linear", "factor": 4, "rope_theta": 500})
    newer = converted(tiny).read_bytes()
    edit(
        tiny / "config.json",
        rope_parameters=None,
        rope_scaling={"type": "linear", "factor": 4},
        rope_theta=500,
    )
    assert converted(tiny).read_bytes() == newer


def test_llama_quantize_takes_our_f16_and_gives_our_q8_0():
    theirs, ours = models.quantized("135M", "Q8_0"), models.converted("135M", "Q8_0")

    def tensor_bytes(path):
        data = np.memmap(path, mode="r")
        return {t.name: data[t.offset : t.offset + t.size] for t in header(path).tensors.values()}

    theirs, ours = tensor_bytes(theirs), tensor_bytes(ours)
    assert theirs.keys() == ours.keys()
    for name, data in ours.items():
        assert np.mean(data == theirs[name]) > 0.999, name


@pytest.mark.parametrize(
    ("quantization", "head", "tolerance"),
    [("F16", "F16", 0.001), ("Q8_0", "Q8_0", 0.01), ("Q4_0", "Q8_0", 0.1)],
)
def test_ggufs_reader_finds_the_original_weights(quantization, head, tolerance, tmp_path):
    folder = save_tiny(tmp_path, intermediate_size=50)
    reader = gguf.GGUFReader(converted(folder, quantization))
    assert reader.fields["general.name"].contents() == "tiny"
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{quantization}"]
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    kinds = ["blk.0.ffn_up", "blk.0.ffn_down", "output_norm", "output"]
    assert [tensors[f"{name}.weight"].tensor_type.name for name in kinds] == [
        quantization,
        "F16",
        "F32",
        head,
    ]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, original in load_file(folder / "model.safetensors").items():
        tensor = tensors.pop(names.get_name(name, try_suffixes=[".weight"]))
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if "q_proj" in name or "k_proj" in name:
            heads = values.reshape(-1, 16, 64)
            values = np.concatenate([heads[:, 0::2], heads[:, 1::2]], axis=1).reshape(-1, 64)
        assert relative_error(values, original.numpy()) < tolerance, name
    assert not tensors


def test_a_stored_head_of_a_tied_model_is_kept_only_if_it_differs(tiny):
    edit(tiny / "config.json", tie_word_embeddings=True)
    assert "output.weight" in header(converted(tiny)).tensors
    edit_tensors(tiny, {"lm_head.weight": load_file(tiny / "model.safetensors")["model.embed_tokens.weight"]})
    assert "output.weight" not in header(converted(tiny)).tensors


def test_the_template_and_every_end_token_are_carried_over(tiny):
    edit(tiny / "generation_config.json", eos_token_id=[2, 300, 301, 302])
    metadata = header(converted(tiny)).metadata
    assert metadata["tokenizer.chat_template"] == "{{ messages[0].content }}"
    assert [metadata[f"tokenizer.ggml.{end}_token_id"] for end in ("bos", "eos", "eot")] == [1, 2, 302]
    tokenizer = Tokenizer(metadata)
    assert tokenizer.stop_ids == {2, 300, 301, 302}
    text = TEXT + " 🦙\n"
    expected = transformers.AutoTokenizer.from_pretrained(tiny).encode(text)
    assert tokenizer.encode(text, add_special=True, parse_special=True) == expected


def test_a_tokenizer_like_llama_3s_is_recognised(tiny):
    cuts, processors = tokenizers.pre_tokenizers, tokenizers.processors
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=True))
    words = cuts.Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
    backend.pre_tokenizer = cuts.Sequence([words, cuts.ByteLevel(add_prefix_space=False, use_regex=False)])
    first = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.post_processor = processors.Sequence([processors.ByteLevel(), first])
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=200, special_tokens=["<unk>", "<s>", "</s>"])
    backend.train_from_iterator([TEXT], trainer)
    backend.save(str(tiny / "tokenizer.json"))
    (tiny / "tokenizer_config.json").unlink()
    path = converted(tiny)
    assert header(path).metadata["tokenizer.ggml.pre"] == "llama-bpe"
    assert run_llama_cpp(path, tiny)[0] == backend.encode(TEXT).ids


def test_the_older_spelling_of_sentencepieces_spaces_is_recognised(tiny):
    newer = converted(tiny).read_bytes()
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    both = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace]}
    edit(tiny / "tokenizer.json", pre_tokenizer=None, normalizer=both)
    assert converted(tiny).read_bytes() == newer
    edit(tiny / "tokenizer.json", normalizer=replace)
    assert header(converted(tiny)).metadata["tokenizer.ggml.add_space_prefix"] is False


def test_the_bytes_change_only_with_the_converters_version():
    with models.converted("135M", "Q8_0").open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    assert (CONVERTER_VERSION, digest[:16]) == (2, "6197199f9377560c")


def test_two_conversions_at_once_leave_one_whole_file(tiny):
    expected = converted(tiny).read_bytes()
    target = tiny / "out" / "model.gguf"
    reports = []

    def overtake(done, total):
        reports.append((done, total))
        if len(reports) == 5:
            converted(tiny)
        assert target.read_bytes() == expected

    converted(tiny, progress=overtake)
    assert target.read_bytes() == expected
    assert list(target.parent.iterdir()) == [target]
    total = sum(tensor.nbytes for tensor in load_file(tiny / "model.safetensors").values())
    assert reports == sorted(reports)
    assert (reports[0], reports[-1]) == ((0, total), (total, total))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_stays_below_the_size_of_the_largest_tensor(tmp_path):
    script = (
        "import sys; from pathlib import Path; from layerline.convert.conversion import convert\n"
        "convert(Path(sys.argv[1]), Path(sys.argv[2]), 'Q8_0', name='smol')\n"
        "print(Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0])"
    )
    command = [sys.executable, "-c", script, models.original("135M"), tmp_path / "model.gguf"]
    embedding_bytes = 49152 * 576 * 4
    assert int(subprocess.check_output(command)) * 1024 < embedding_bytes


def assert_refused(reason, named, action, *arguments):
    with pytest.raises(LayerlineError, match=named) as raised:
        action(*arguments)
    assert raised.value.reason == reason


QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}
UNEVEN = ["full_attention", "sliding_attention"]
SPLIT = {"type": "Split", "pattern": {"Regex": "unheard-of"}, "behavior": "Isolated"}


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("config", {"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ("config", {"architectures": ["Qwen3MoeForCausalLM"]}, "norm_topk_prob"),
        ("config", {"architectures": ["Qwen3MoeForCausalLM"], "mlp_only_layers": [0]}, "mlp_only_layers"),
        ("config", {"architectures": ["Qwen2ForCausalLM"], **QWEN_WINDOW}, "use_sliding_window"),
        ("config", {"architectures": ["GptOssForCausalLM"], "swiglu_limit": 5}, "swiglu_limit"),
        ("config", {"architectures": ["Gemma2ForCausalLM"], "layer_types": UNEVEN}, "layer_types"),
        ("config", {"architectures": ["Gemma3ForCausalLM"], "attn_logit_softcapping": 9}, "softcapping"),
        ("config", {"head_dim": 100}, "head size is 100"),
        ("config", {"hidden_act": "gelu"}, "hidden_act"),
        ("config", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("config", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("config", {"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ("config", {"rope_scaling": {"type": "yarn", "factor": 4, "attn_factor": 2}}, "attn_factor"),
        ("config", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("tokenizer", {"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ("tokenizer", {"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}, "Unigram"),
        (
            "tokenizer",
            {
                "model": {"vocab": {"a": 3, "aa": 4}, "merges": ["a a"]},
                "pre_tokenizer": {"type": "Sequence", "pretokenizers": [SPLIT, {"type": "ByteLevel"}]},
            },
            "unheard-of",
        ),
    ],
)
def test_what_would_be_lost_is_refused_before_the_weights_are_there(tiny, file, changes, named):
    (tiny / "model.safetensors").unlink()
    check_convertible(tiny)
    edit(tiny / f"{file}.json", **changes)
    assert_refused("UnsupportedModel", named, check_convertible, tiny)


@pytest.mark.parametrize(
    ("name", "tensor", "reason"),
    [
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(64), "UnsupportedModel"),
        ("model.norm.weight", torch.ones(64, dtype=torch.int8), "UnsupportedModel"),
        ("lm_head.weight", torch.full((352, 64), 1e6), "UnsupportedModel"),
        ("lm_head.weight", None, "InvalidModel"),
        ("model.norm.weight", torch.ones(63), "InvalidModel"),
        ("model.norm.weight", torch.full((64,), torch.nan), "InvalidModel"),
    ],
)
def test_a_bad_tensor_is_named_and_no_file_is_left(tiny, name, tensor, reason):
    edit_tensors(tiny, {name: tensor})
    assert_refused(reason, name, converted, tiny)
    assert not list(tiny.glob("out/*"))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_named(tiny, name):
    (tiny / name).write_bytes((tiny / name).read_bytes()[:-20])
    assert_refused("InvalidModel", name, converted, tiny)
    (tiny / name).unlink()
    assert_refused("InvalidModel", name.split(".")[1], converted, tiny)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "id"]), inner),
    max_leaves=3,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(name=st.sampled_from(["config", "tokenizer", "tokenizer_config", "generation_config"]), data=st.data())
def test_any_value_in_the_small_files_is_refused_or_converted(pristine, tmp_path_factory, name, data):
    folder = shutil.copytree(pristine, tmp_path_factory.mktemp("damaged") / "model")
    path = folder / f"{name}.json"
    key = data.draw(st.sampled_from(sorted(json.loads(path.read_text()))))
    edit(path, **{key: data.draw(json_values)})
    try:
        target = converted(folder)
    except LayerlineError:
        return
    assert len(Tokenizer(header(target).metadata).spellings) == 352
