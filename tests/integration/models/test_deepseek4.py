"""What is particular to DeepSeek V4 and V4.1: published ratios, quantised checkpoints and V4's MTP head."""

import json
import random
import re
import shutil
from dataclasses import replace
from itertools import pairwise

import gguf
import numpy as np
import pytest
import torch
import transformers

from layerline.convert.conversion import convert
from layerline.errors import LayerlineError
from layerline.models.profile import profile_of
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.proto.layerline_pb2 import Step
from layerline_shard.runner.stage import Stage
from support.checkpoints import TEXT, save_case
from support.deepseek_checkpoints import IN_FP8, PUBLISHED_RATIOS, quantised_copy, to_fp8
from support.family_checkpoints import edit_checkpoint
from support.llama_cpp_converter import convert_with_llama_cpp
from support.mtp_heads import MtpStage, part
from support.requirements import long, new_llama_cpp
from support.runtime import architecture_of
from support.tiny import rewrite
from support.tiny_families import (
    BACKENDS,
    CLOSE,
    FAR,
    NEAR,
    Tiny,
    by_llama_cpp,
    errors,
    loaded,
    quantized,
    run_llama_cpp,
    tiny_gguf,
    tiny_model,
    transformers_logits,
    usual_error,
)

FP8_BLOCKS = {"deepseek4": 128, "deepseek41": 32}
# This has over three groups of 128 tokens.
LONG_TEXT = " ".join(random.Random(0).choices(TEXT.split(), k=220))


def copy_of(case, folder, edit=lambda *_: None):
    others = shutil.ignore_patterns("*.gguf", "quantised-*")
    edit_checkpoint(copy := shutil.copytree(tiny_gguf(case).parent, folder / "copy", ignore=others), edit)
    return copy


def converted(folder, quantization="F16"):
    convert(folder, folder / "model.gguf", quantization, name="tiny")
    return folder / "model.gguf"


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def values_of(tensor):
    return (
        tensor.data if tensor.tensor_type.name == "I32" else gguf.dequantize(tensor.data, tensor.tensor_type)
    )


@pytest.fixture(scope="module")
def published_ratios(tmp_path_factory):
    """Returns V4 with the ratios that llama.cpp can run, and transformers' logits for a longer text."""
    folder = save_case(
        tmp_path_factory.mktemp("v4"), "deepseek4", num_nextn_predict_layers=0, **PUBLISHED_RATIOS
    )
    tokens = transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(LONG_TEXT)
    assert len(tokens) > 3 * 128
    return Tiny(converted(folder), *transformers_logits(folder, tokens))


def test_groups_of_128_tokens_agree_with_transformers(published_ratios):
    model = published_ratios
    assert errors(model.logits(), model.expected).max() < CLOSE
    assert usual_error(model.logits(without=["heavily compressed rows"]), model.expected) > FAR


@pytest.mark.long
def test_llama_cpp_agrees_on_v4_as_either_converter_writes_it(published_ratios):
    model = published_ratios
    for path in model.path, by_llama_cpp("deepseek4", model.path.parent):
        theirs = run_llama_cpp(path, model.tokens, new_llama_cpp, LONG_TEXT)
        assert usual_error(model.logits("reference", path), theirs) < NEAR
    assert errors(model.logits(path=path), theirs).max() < CLOSE


@pytest.mark.long
@pytest.mark.parametrize("hidden", [128, 256])
def test_llama_cpp_agrees_on_v4_when_quantised(tmp_path, hidden):
    save_case(tmp_path, "deepseek4", hidden_size=hidden, **PUBLISHED_RATIOS)
    path = quantized(
        by_llama_cpp("deepseek4", tmp_path), tmp_path / "quantized.gguf", "Q4_K_M", new_llama_cpp
    )
    tokens = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).encode(LONG_TEXT)
    model = Tiny(path, tokens, None)
    exact, theirs = (
        run_llama_cpp(own, tokens, new_llama_cpp, LONG_TEXT)
        for own in (rewrite(path, tmp_path / "f32.gguf"), path)
    )
    assert usual_error(model.logits("reference"), exact) < NEAR
    ours = model.logits("native")
    assert max(usual_error(ours, exact), usual_error(ours, theirs)) < 0.06


@pytest.mark.long
def test_v41s_candidate_source_picks_from_all_rows_when_it_has_few_blocks(tmp_path):
    save_case(tmp_path, "deepseek41", candidate_topk_blocks=3, candidate_block_size=8)
    tokens = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).encode(TEXT)
    model = Tiny(by_llama_cpp("deepseek41", tmp_path), tokens, None)
    assert errors(model.logits(), run_llama_cpp(model.path, tokens, new_llama_cpp)).max() < CLOSE


def last_logits(model, options, cuts, ends):
    """Runs the text in chunks that end at `ends`, through stages that start at `cuts`."""
    held, backend = model.hold(options=options), loaded(model.path, "native")[1]
    for start, stop in pairwise([0, *ends, len(model.tokens)]):
        chunk, tokens = part(model.tokens, start, stop)
        step = Step(chunks=[chunk], tokens=tokens)
        for first, end in pairwise(cuts):
            step = Stage("s", 1, held, range(first, end), backend, 1).run(step)
    return step.samples[0].logits


@pytest.mark.parametrize("types", ["f16 q8_0", *long("q8_0 bf16", "q4_0 f16", "bf16 f32")])
def test_every_cut_and_chunks_around_a_groups_end_give_the_same_bits(published_ratios, types):
    key_type, wire_type = types.split()
    options = ModelOptions(key_type=key_type, wire_type=wire_type)
    for model, ends in (
        (published_ratios, [3, 4, 127, 128, 129, 255, 257]),
        (tiny_model("deepseek41"), [1, 2, 33]),
    ):
        cuts = profile_of(architecture_of(model.path)).cuts
        assert last_logits(model, options, cuts, ends) == last_logits(model, options, [0, cuts[-1]], [])
        assert usual_error(model.logits(options=options), model.expected) < (
            0.15 if key_type == "q4_0" else 0.05
        )


@pytest.mark.parametrize("case", ["deepseek4", *long("deepseek41")])
def test_a_quantised_checkpoint_keeps_its_values_and_its_experts_stay_in_four_bits(tmp_path, case):
    def as_fp8_would_have_them(tensors, _):
        tensors |= {
            name: to_fp8(tensors[name], FP8_BLOCKS[case])[0] for name in filter(IN_FP8.fullmatch, tensors)
        }

    folder = copy_of(case, tmp_path, as_fp8_would_have_them)
    expected, actual = (
        tensors_of(converted(own)) for own in (folder, quantised_copy(folder, FP8_BLOCKS[case]))
    )
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        assert np.array_equal(values_of(tensor), values_of(expected[name])), name
        assert (tensor.tensor_type.name == "MXFP4") == name.endswith("_exps.weight")


@pytest.mark.long
@pytest.mark.parametrize(("case", "quantization"), [("deepseek4", "Q8_0"), ("deepseek41", "F16")])
def test_llama_cpps_converter_reads_the_same_values_from_a_quantised_checkpoint(tmp_path, case, quantization):
    folder = quantised_copy(copy_of(case, tmp_path), FP8_BLOCKS[case])
    ours = tensors_of(converted(folder, quantization))
    theirs = tensors_of(convert_with_llama_cpp(folder, folder / "theirs.gguf"))
    packed = [name for name in theirs if re.search(r"_(exps|shexp|q_[ab]|output_[ab]|attn_kv)\.weight", name)]
    assert len(packed) > 40
    for name in packed:
        assert np.array_equal(values_of(ours[name]), values_of(theirs[name])), name


@pytest.mark.long
def test_v4_as_transformers_saves_it_gives_the_same_file(tmp_path):
    def without_head(tensors, _):
        for name in [name for name in tensors if name.startswith("mtp.")]:
            del tensors[name]

    folder = copy_of("deepseek4", tmp_path, without_head)
    expected = converted(folder).read_bytes()
    transformers.DeepseekV4ForCausalLM.from_pretrained(folder).save_pretrained(folder)
    assert "compress" in json.loads((folder / "config.json").read_text())["rope_parameters"]
    assert converted(folder).read_bytes() == expected


def _set(**changes):
    return lambda _, settings: settings.get("text_config", settings).update(changes)


@pytest.mark.parametrize(
    ("case", "edit", "complaint"),
    [
        ("deepseek4", _set(scoring_func="sigmoid"), "scoring_func"),
        ("deepseek4", _set(layer_types=None, compress_ratios=[0, 4]), "each layer's compression ratio"),
        ("deepseek4", _set(compress_rates={"heavily_compressed_attention": 24}), "pooled over 24"),
        ("deepseek4", _set(compress_rates={"compressed_sparse_attention": 8}), "must have a ratio of 4"),
        ("deepseek4", _set(o_groups=3), "multiple of o_groups"),
        (
            "deepseek4",
            _set(rope_scaling={"type": "yarn", "factor": 4, "attention_factor": 2}),
            "attention_factor",
        ),
        (
            "deepseek4",
            lambda tensors, _: tensors["layers.1.ffn.gate.tid2eid"].add_(1 << 32),
            "names an expert",
        ),
        ("deepseek41", _set(gate_temp=2.0), "gate_temp"),
        (
            "deepseek41",
            _set(index_source_layer_ids=[1, 3]),
            "no place for tensor model.layers.8.attn.indexer",
        ),
    ],
)
def test_what_a_gguf_cannot_say_is_not_converted(tmp_path, case, edit, complaint):
    with pytest.raises(LayerlineError, match=complaint):
        converted(copy_of(case, tmp_path, edit))


class HeadJudge:
    """V4's head for multi-token prediction, which transformers lacks, made of its layer and its connection.

    Each stream's input is e_proj(enorm(embedding)) + h_proj(hnorm(stream)), as in llama.cpp.
    """

    def __init__(self, scratch):
        def as_the_only_layer(tensors, settings):
            self._own = {
                name.removeprefix("mtp.0."): t for name, t in tensors.items() if name.startswith("mtp.")
            }
            tables = {name: tensors[name] for name in ("embed.weight", "head.weight")}
            tensors.clear()
            tensors |= {
                name: t for name, t in self._own.items() if name.startswith(("hc_head", "norm"))
            } | tables
            tensors |= {f"layers.0.{name}": t for name, t in self._own.items() if re.search("attn|ffn", name)}
            settings |= {"num_hidden_layers": 1, "num_hash_layers": 0}

        self._model, self._head = (
            transformers.DeepseekV4ForCausalLM.from_pretrained(folder, attn_implementation="eager")
            for folder in (tiny_gguf("deepseek4").parent, copy_of("deepseek4", scratch, as_the_only_layer))
        )

    @torch.no_grad()
    def logits(self, tokens, drafted):
        """Returns the logits of each drafted token, after `tokens`, whose last has just been sampled."""
        streams, rows = (
            torch.nn.functional.pad(self._run(self._model, tokens[:-1])[0], (0, 0, 0, 0, 1, 0)),
            [],
        )
        for count in range(len(drafted)):
            given = [*tokens, *drafted[:count]]
            embedded = self._head.get_input_embeddings()(torch.tensor([given]))[:, :, None]
            inputs = self._project("e", embedded) + self._project("h", streams)
            with self._head.model.layers[0].register_forward_pre_hook(
                lambda _, old, new=inputs: (new, *old[1:])
            ):
                own, logits = self._run(self._head, given)
            streams = torch.cat([streams, own[:, -1:]], dim=1)
            rows.append(logits[0, -1].numpy())
        return np.array(rows)

    def _project(self, letter, x):
        normed = torch.nn.functional.rms_norm(x, x.shape[-1:], self._own[f"{letter}norm.weight"], 1e-6)
        return normed @ self._own[f"{letter}_proj.weight"].T

    @staticmethod
    def _run(model, tokens):
        """Returns the streams after the last layer, and the logits."""
        streams = []
        with model.model.hc_head.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0])):
            logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits
        return streams[0], logits


def test_v4s_head_matches_transformers_layer_and_no_detail_can_be_left_out(tmp_path):
    judge, tokens = HeadJudge(tmp_path), [(7 * i * i + i) % 300 + 3 for i in range(46)]

    def head_errors(backend="native", **changes):
        def edit(model):
            return replace(model, mtp=replace(model.mtp, **{key: new(model) for key, new in changes.items()}))

        stage = MtpStage(tiny_gguf("deepseek4"), backend, edit)
        for start, stop in [(0, 16), (16, 21), (21, len(tokens))]:
            (sample,), (logits,) = stage.run(part(tokens, start, stop, count=4))
        assert len(logits) == 4
        return errors(logits, judge.logits([*tokens, sample.token], sample.draft[:]))

    for backend in BACKENDS:
        assert head_errors(backend).max() < CLOSE
    assert head_errors(head_connection=lambda model: model.head_connection).max() > FAR
    assert head_errors(output_norm=lambda model: model.output_norm).max() > FAR
    assert head_errors(hidden_norm=lambda model: model.mtp.embedding_norm).max() > FAR


def test_the_head_has_its_own_rope_where_every_layer_is_compressed_as_in_v4_pro(tmp_path):
    changes = PUBLISHED_RATIOS | {"num_hidden_layers": 1, "num_hash_layers": 1, "compress_ratios": [4, 0]}
    stage = MtpStage(converted(save_case(tmp_path, "deepseek4", **changes)))
    (sample,), _ = stage.run(part(range(3, 30), 0, 27, count=2))
    layout = stage.model.architecture
    assert len(sample.draft) == 2 and layout.blocks[0].rope.yarn and not layout.mtp.layer.rope.yarn
