"""What is particular to the families with n-gram tables: their types, their refusals and Qwen's MTP head."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from layerline.convert.conversion import convert
from layerline.errors import LayerlineError
from layerline.models.draft_model import checked_draft
from layerline.models.ngram_builder import TABLE
from layerline.models.registry import read_architecture
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.device_copies import to_host
from layerline_shard.model.forward_pass import pack_tokens
from support.checkpoints import save_case
from support.family_checkpoints import edit_checkpoint
from support.llama_cpp_converter import convert_with_llama_cpp
from support.mtp_heads import MtpStage, part
from support.processes import layerline
from support.published_shapes import deepseek_v41_flash, qwen38_flash_next
from support.requirements import new_llama_cpp
from support.runtime import header_of
from support.tiny import rewrite
from support.tiny_families import (
    BACKENDS,
    CLOSE,
    CONTEXT,
    FAR,
    NEAR,
    errors,
    judged,
    llama_cpps_gguf,
    run_llama_cpp,
    tiny_gguf,
    tiny_model,
    transformers_logits,
    usual_error,
)


def copy_of(case, folder, edit):
    others = shutil.ignore_patterns("*.gguf", "quantised-*")
    edit_checkpoint(shutil.copytree(tiny_gguf(case).parent, folder, ignore=others, dirs_exist_ok=True), edit)
    return folder


def converted(folder, quantization="F16"):
    convert(folder, folder / "ours.gguf", quantization, name="tiny")
    return folder / "ours.gguf"


@pytest.mark.long
@pytest.mark.parametrize("case", ["qwen4exp", "deepseek41"])
def test_our_conversion_has_the_hash_that_llama_cpps_has(case):
    ours, theirs = (
        [
            block.ngram_embedding.hash
            for block in read_architecture(header_of(path)).blocks
            if block.ngram_embedding
        ]
        for path in (tiny_gguf(case), llama_cpps_gguf(case))
    )
    assert ours and ours == theirs


@pytest.mark.long
def test_a_table_in_fp8_keeps_its_scale_in_both_converters(tmp_path):
    def to_fp8(tensors, settings, kind=torch.float8_e4m3fn, scale=1):
        for name in [name for name in tensors if ".ngram_embedding.shard_" in name]:
            tensors[name] = (tensors[name] * 4).to(torch.float8_e4m3fn).to(kind)
            tensors[name] = tensors[name] if scale == 1 else tensors[name] * scale
        if scale == 1:
            tensors[name.partition("shard_")[0] + "weight_scale"] = torch.tensor([0.375])
            settings["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}

    model, folder = tiny_model("qwen4exp"), copy_of("qwen4exp", tmp_path / "fp8", to_fp8)
    plain = copy_of("qwen4exp", tmp_path / "plain", lambda *both: to_fp8(*both, torch.float32, 0.375))
    _, expected = transformers_logits(plain)
    theirs = convert_with_llama_cpp(folder, folder / "theirs.gguf", "auto")
    assert header_of(theirs).tensors[TABLE].type.name == "F8_E4M3"
    for path in theirs, converted(folder):
        assert errors(model.logits(path=path), expected).max() < CLOSE


@pytest.mark.long
@pytest.mark.parametrize("kind", ["q4_0", "q5_1", "iq4_nl", "bf16"])
def test_llama_cpp_agrees_on_a_table_in_another_type(tmp_path, kind):
    model, path = tiny_model("qwen4exp"), tmp_path / "table.gguf"
    flags = ["--tensor-type", f"per_layer_token_embd={kind}", "--token-embedding-type", kind]
    command = [new_llama_cpp("llama-quantize"), *flags, llama_cpps_gguf("qwen4exp"), path, "Q8_0", "1"]
    subprocess.run(command, check=True, capture_output=True)
    assert header_of(path).tensors[TABLE].type.name == kind.upper()
    exact = run_llama_cpp(rewrite(path, tmp_path / "decoded.gguf"), model.tokens, new_llama_cpp)
    assert usual_error(model.logits("reference", path), exact) < NEAR


@pytest.mark.parametrize("backend", ["native", "reference", pytest.param("triton", marks=pytest.mark.long)])
def test_a_recorded_pass_takes_each_steps_own_rows(backend):
    model = tiny_model("qwen4exp")
    held, tokens = model.hold(backend), model.tokens
    for start, stop in [(0, 3), (3, 6), (6, 10), (10, 11)]:
        chunk, own = part(tokens, start, stop)
        output = held.forward_to_logits(
            range(4), pack_tokens(own), batch_of([chunk], CONTEXT, own), [len(own)]
        )
        assert errors(to_host(output.rows), model.expected[start:stop]).max() < (
            NEAR if backend == "triton" else CLOSE
        )


class HeadJudge:
    """The head for multi-token prediction, which transformers lacks, made of its layer and its connection.

    Each stream's input is fc_embedding(norm(embedding)) + fc_hidden(norm(stream)), as in llama.cpp.
    """

    def __init__(self, scratch):
        def as_the_only_layer(tensors, settings):
            self._own = {
                n.removeprefix("mtp."): tensors.pop(n) for n in list(tensors) if n.startswith("mtp.")
            }
            for name in [name for name in tensors if ".layers." in name]:
                del tensors[name]
            tensors |= {f"model.{n}": t for n, t in self._own.items() if n.startswith(("layers", "hyper"))}
            settings |= {"num_hidden_layers": 1, "layer_types": ["full_attention"], "ple_layer_ids": []}

        self._model, self._head = (
            transformers.Qwen4ExpForCausalLM.from_pretrained(folder, attn_implementation="eager")
            for folder in (tiny_gguf("qwen4exp").parent, copy_of("qwen4exp", scratch, as_the_only_layer))
        )

    @torch.no_grad()
    def logits(self, tokens, drafted):
        streams, rows = torch.nn.functional.pad(self._run(self._model, tokens[:-1])[0], (0, 0, 1, 0)), []
        for count in range(len(drafted)):
            given = [*tokens, *drafted[:count]]
            embedded = self._head.get_input_embeddings()(torch.tensor([given]))
            inputs = (self._project("embedding", embedded) + self._project("hidden", streams)).flatten(2)
            with self._head.model.layers[0].register_forward_pre_hook(
                lambda _, old, new=inputs: (new, *old[1:])
            ):
                own, logits = self._run(self._head, given)
            streams = torch.cat([streams, own[:, -1:]], dim=1)
            rows.append(logits[0, -1].numpy())
        return np.array(rows)

    def _project(self, name, x):
        matrix = self._own[f"fc_{name}.weight"]
        normed = torch.nn.functional.rms_norm(x.unflatten(2, (-1, len(matrix))), [len(matrix)], None, 1e-6)
        return normed * (1 + self._own[f"pre_fc_norm_{name}.weight"].view(-1, len(matrix))) @ matrix.T

    @staticmethod
    def _run(model, tokens):
        streams = []
        with model.model.hyper_connection_mixer.register_forward_pre_hook(lambda _, x: streams.append(x[0])):
            logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits
        return streams[0], logits


@pytest.mark.parametrize("write", [tiny_gguf, pytest.param(llama_cpps_gguf, marks=pytest.mark.long)])
def test_qwens_head_matches_transformers_layer(tmp_path, write):
    judge, tokens = HeadJudge(tmp_path), [(7 * i * i + i) % 300 + 3 for i in range(46)]

    def head_errors(path, backend="native", edit=lambda model: model):
        stage = MtpStage(path, backend, edit)
        for start, stop in [(0, 16), (16, 21), (21, len(tokens))]:
            (sample,), (logits,) = stage.run(part(tokens, start, stop, count=3))
        assert len(logits) == 3
        return errors(logits, judge.logits([*tokens, sample.token], sample.draft[:]))

    def with_the_models_connection(model):
        return replace(model, mtp=replace(model.mtp, head_connection=model.head_connection))

    path = write("qwen4exp")
    for backend in BACKENDS:
        assert head_errors(path, backend).max() < CLOSE
    assert head_errors(path, edit=with_the_models_connection).max() > FAR


def _set(**changes):
    return lambda _, settings: settings.get("text_config", settings).update(changes)


def _without(ending):
    return lambda tensors, _: tensors.pop(next(name for name in tensors if name.endswith(ending)))


@pytest.mark.parametrize(
    ("case", "edit", "complaint"),
    [
        ("qwen4exp", _set(output_gate_type="silu"), "output_gate_type"),
        ("qwen4exp", _set(output_gate_type=None), "output_gate_type"),
        ("qwen4exp", _set(ple_layer_ids=[1, 2]), "several ple_layer_ids"),
        ("qwen4exp", _set(eos_token_id=None), "eos_token_id"),
        ("qwen4exp", _set(indexer_budget=18), "multiple of indexer_compress_ratio"),
        ("qwen4exp", _without("shard_3.weight"), "its heads need"),
        ("deepseek41", _set(engram_layer_ids=[4, 1]), "ascending"),
        ("deepseek41", _set(engram_compressed_vocab_size=300), "engram_compressed_vocab_size"),
        ("deepseek41", _set(engram_vocab_size=300), "engram.embed.weight has shape"),
    ],
)
def test_a_faulty_checkpoint_is_not_converted(tmp_path, case, edit, complaint):
    with pytest.raises(LayerlineError, match=complaint):
        converted(copy_of(case, tmp_path, edit))


@pytest.mark.parametrize("make", [qwen38_flash_next, deepseek_v41_flash])
def test_any_faulty_key_of_the_hash_is_refused_by_name(make):
    file = make()
    keys = [key for key in file.metadata if ".ple." in key or ".engram." in key]
    assert len(keys) == 8
    for key in keys:
        own = file.metadata[key]
        listed = (
            [own[:-1], [*own[:-1], -1], [*own[:-1], 1 << 64], 3]
            if isinstance(own, list)
            else [[own], 1 << 30]
        )
        for value in [None, "a", 1.5, *listed]:
            with pytest.raises(LayerlineError, match=r"\.(ple|engram)\.|per_layer"):
                read_architecture(replace(file, metadata=file.metadata | {key: value}))
    table = file.tensors[TABLE]
    with pytest.raises(LayerlineError, match=r"has 1,000 rows|from 0 to 1,000"):
        read_architecture(
            replace(file, tensors=file.tensors | {TABLE: replace(table, shape=(1000, table.columns))})
        )
    with pytest.raises(LayerlineError, match="cannot be a draft"):
        checked_draft(file, file)


@pytest.mark.long
def test_local_mode_reads_a_table_in_place_and_needs_no_disk(tmp_path):
    # Nothing can be written under this, so no table can be copied.
    (tmp_path / "file").touch()
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1/mapped").symlink_to(tmp_path / "file")
    arguments = (
        "run",
        tiny_gguf("qwen4exp"),
        "--raw",
        "-p",
        "The river",
        "--temperature",
        0,
        "--max-tokens",
        8,
    )
    one, two = (
        layerline(*arguments, "--shards", count, env={"LAYERLINE_CACHE_DIR": str(tmp_path)})
        for count in (1, 2)
    )
    assert one.returncode == 0 and one.stdout.strip() and one.stdout == two.stdout, one.stderr


@pytest.mark.long
def test_a_convolution_wider_than_any_head_agrees_with_transformers(tmp_path):
    model = judged(save_case(tmp_path, "qwen4exp", hidden_size=1408))
    assert errors(model.logits(), model.expected).max() < CLOSE
