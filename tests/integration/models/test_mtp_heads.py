"""Compares the logits of each family's multi-token prediction head with transformers'."""

from dataclasses import replace

import pytest

from layerline.models.attention import LatentAttention, SelfAttention
from layerline.models.indexer import Indexer
from layerline.models.layout import OUTPUT_NORM
from support.layout_features import changed
from support.llama_cpp_converter import convert_with_llama_cpp
from support.mtp_heads import MTP_CASES, Judge, MtpStage, gguf_with_head, part
from support.tiny_families import CLOSE, FAR, NEAR, errors, tiny_gguf, usual_error

# The draft tokens run past the end of the last page.
TOKENS, DRAFTED = [(7 * i * i + i) % 300 + 3 for i in range(46)], 4


def with_head(**changes):
    """Returns an edit of the layout. Each change is a function of the model."""
    return lambda model: replace(
        model, mtp=replace(model.mtp, **{k: new(model) for k, new in changes.items()})
    )


def _without_rope(model):
    return changed(model.mtp.layer, SelfAttention | LatentAttention | Indexer, {"rope": None})


BREAKS = {
    "order of norms": with_head(
        embedding_norm=lambda m: m.mtp.hidden_norm, hidden_norm=lambda m: m.mtp.embedding_norm
    ),
    "own final norm": with_head(output_norm=lambda model: model.tensors[OUTPUT_NORM]),
    "positions": with_head(layer=_without_rope),
}


def head_logits(judge, path, *arguments):
    """Returns ours and the judge's, after a prompt in three chunks."""
    stage = MtpStage(path, *arguments)
    for start, stop in [(0, 16), (16, 21), (21, len(TOKENS))]:
        (sample,), (logits,) = stage.run(part(TOKENS, start, stop, count=DRAFTED))
    assert len(sample.draft) == DRAFTED
    return logits, judge.logits([*TOKENS, sample.token], sample.draft[:])


@pytest.mark.parametrize("case", MTP_CASES)
def test_the_head_matches_transformers_and_no_detail_can_be_left_out(case, tmp_path):
    judge, path = Judge(case, tmp_path), gguf_with_head(case)
    for backend in ("native", "reference"):
        assert errors(*head_logits(judge, path, backend)).max() < CLOSE
    for name, edit in BREAKS.items():
        if name != "positions" or case not in ("nemotron-h-latent", "glm5-next"):  # They have no RoPE.
            assert errors(*head_logits(judge, path, "native", edit)).max() > FAR, name
    judge.head.config.mtp_hidden_states_first = True
    assert errors(*head_logits(judge, path)).min() > FAR


def test_a_page_without_the_heads_kv_is_passed_over_and_shifts_no_position(tmp_path):
    stage = MtpStage(tiny_gguf("glm4moe"))
    stage.run(part(TOKENS, 0, 40))
    stage.model.mtp.pool.free([1])
    (sample,), (logits,) = stage.run(part(TOKENS, 40, len(TOKENS), count=DRAFTED))
    expected = Judge("glm4moe", tmp_path).logits([*TOKENS, sample.token], sample.draft[:], range(16, 32))
    assert errors(logits, expected).max() < CLOSE


@pytest.mark.long
@pytest.mark.parametrize("case", MTP_CASES)
def test_the_head_matches_as_llama_cpps_converter_writes_it(case, tmp_path):
    path = convert_with_llama_cpp(gguf_with_head(case).parent, tmp_path / "theirs.gguf")
    assert errors(*head_logits(Judge(case, tmp_path), path)).max() < CLOSE


@pytest.mark.long
@pytest.mark.parametrize("case", ["qwen35", "glm-flash"])
def test_the_head_matches_on_triton(case, tmp_path):
    assert usual_error(*head_logits(Judge(case, tmp_path), tiny_gguf(case), "triton")) < NEAR
