"""Tiny models with multi-token prediction heads: a judge for the head, and a last stage that runs one."""

import contextlib
import functools
import json
import shutil
from unittest.mock import patch

import numpy as np
import torch
import transformers
from transformers.modeling_layers import MtpLayer

from layerline.convert.conversion import convert
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import Sampling, SequenceChunk, StateSlots, Step
from layerline_shard.backends.device_copies import to_host
from layerline_shard.runner import mtp_proposer, proposal
from layerline_shard.runner.stage import Stage
from support.family_checkpoints import edit_checkpoint
from support.hybrid_checkpoints import add_qwen_predictor
from support.runtime import hold_whole
from support.tiny import rewrite
from support.tiny_families import EXACT_KV, loaded, tiny_gguf

_QWEN = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "norm": "norm"}
_QWEN = {"mtp.layers.0.": 2}, {role: f"mtp.{name}" for role, name in _QWEN.items()}
_GLM = {role: f"model.layers.3.{role}" for role in ("enorm", "hnorm", "eh_proj")}
_GLM = {"model.layers.3.": 2}, _GLM | {"norm": "model.layers.3.shared_head.norm"}


def _glm5(stem):
    roles = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "norm": "shared_head.norm"}
    return {f"{stem}.layers.4.": 3}, {role: f"{stem}.layers.4.{name}" for role, name in roles.items()}


_NEMOTRON = {role: f"mtp.layers.0.{role}" for role in ("enorm", "hnorm", "eh_proj")}
_NEMOTRON = {"mtp.layers.0.": 2, "mtp.layers.1.": 3}, _NEMOTRON | {"norm": "mtp.layers.1.final_layernorm"}
# Each case has its head's layers, each with a like layer of the model, and then the head's other weights.
MTP_CASES = {
    "qwen35": _QWEN,
    "qwen35moe": _QWEN,
    "qwen3next": _QWEN,
    "glm4moe": _GLM,
    "glm-flash": _GLM,
    "glm-dsa": _glm5("model"),
    "glm5-next": _glm5("model.language_model"),
    "nemotron-h-latent": _NEMOTRON,
}
_SELECTING = ("glm-dsa", "glm5-next")  # Their layers return a selection too.


@functools.cache
def gguf_with_head(case):
    """Returns our conversion of a case. The usual Qwen3-Next has no head, for older llama.cpp's sake."""
    if case != "qwen3next":
        return tiny_gguf(case)
    usual = tiny_gguf(case).parent
    folder = shutil.copytree(usual, usual / "with-head", ignore=shutil.ignore_patterns("*.gguf"))
    edit_checkpoint(folder, add_qwen_predictor)
    convert(folder, folder / "model.gguf", "F16", name="tiny")
    return folder / "model.gguf"


def _from_folder(folder):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


class _HeadLayers(torch.nn.Module):
    """Stands for a decoder layer, and runs a whole decoder in which only the head's layers do anything."""

    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, hidden_states, attention_mask, **_):
        output = self.decoder(inputs_embeds=hidden_states, attention_mask=attention_mask, use_cache=False)
        return output.last_hidden_state


def _passed_over(selecting, hidden_states, *_, **__):
    return (hidden_states, None) if selecting else hidden_states


def _as_one_stream(streams):
    """Stands for a hyper-connection, and keeps all the streams equal to a plain residual."""
    count = streams.shape[2]
    return (
        torch.ones(streams.shape[:3]),
        torch.eye(count).expand(*streams.shape[:2], -1, -1),
        streams[:, :, 0],
    )


class Judge:
    """transformers' `MtpLayer`, around the family's own layers with the checkpoint's head in them."""

    def __init__(self, case, scratch):
        layers, names = MTP_CASES[case]
        folder, own = gguf_with_head(case).parent, {}

        def put_head_in_place(tensors, _):
            own.update({role: tensors[f"{name}.weight"] for role, name in names.items()})
            for prefix, index in layers.items():
                for name in [name for name in tensors if f".layers.{index}." in name and ".hc_" not in name]:
                    tensors[name] = tensors[prefix + name.partition(f".layers.{index}.")[2]].clone()

        edit_checkpoint(
            shutil.copytree(folder, scratch / case, ignore=shutil.ignore_patterns("*.gguf")),
            put_head_in_place,
        )
        self._model, decoder = _from_folder(folder), _from_folder(scratch / case).get_decoder()
        for index, layer in enumerate(decoder.layers):
            if index not in layers.values():
                layer.forward = functools.partial(_passed_over, case in _SELECTING)
            elif hasattr(layer, "attn_hc"):
                layer.attn_hc.forward = layer.ffn_hc.forward = _as_one_stream
        norm, config = getattr(decoder, "norm", None) or decoder.norm_f, decoder.config
        config.rms_norm_eps = getattr(norm, "eps", None) or norm.variance_epsilon
        self.head = MtpLayer(config, lambda *_: _HeadLayers(decoder), type(norm), 0, use_post_norm=False)
        for role, weight in own.items():
            (norm if role == "norm" else getattr(self.head, role)).weight.data = weight

    @torch.no_grad()
    def logits(self, tokens, drafted, unseen=()):
        """Returns the logits of each drafted token, after `tokens`, whose last has just been sampled.

        The head does not attend to the positions in `unseen`.
        """
        hidden = self._model.get_decoder()(input_ids=torch.tensor([tokens[:-1]])).last_hidden_state
        hidden, rows = torch.nn.functional.pad(hidden, (0, 0, 1, 0)), []
        for count in range(len(drafted)):
            embedded = self._model.get_input_embeddings()(torch.tensor([[*tokens, *drafted[:count]]]))
            mask = torch.tensor([[position not in unseen for position in range(embedded.shape[1])]])
            last = self.head(embedded, hidden, None, mask, None, None)[:, -1:]
            hidden = torch.cat([hidden, last], dim=1)
            rows.append(self._model.lm_head(last)[0, 0].numpy())
        return np.array(rows)


class MtpStage:
    """A whole model with its head, as one stage in this process. `edit` may change the head's layout."""

    def __init__(self, path, backend="native", edit=lambda model: model, options=EXACT_KV, *, mtp=True):
        weights, backend = loaded(path, backend)
        self.model = hold_whole(edit(weights.architecture()), weights, backend, 512, options, state_slots=4)
        if mtp:
            self.model.load_mtp(weights)
        self.stage = Stage("s", 1, self.model, range(self.model.architecture.layers), backend, 1)

    def run(self, *parts, **fields):
        """Runs a step of parts from `part`. Returns the samples, and for each the logits of its drafts."""
        step = Step(chunks=[c for c, _ in parts], tokens=[t for _, own in parts for t in own], **fields)
        with _watching_drafts() as seen:
            samples = self.stage.run(step).samples
        return samples, [np.array(seen.get(chunk.sampling.seed, [])) for chunk, _ in parts]


@contextlib.contextmanager
def _watching_drafts():
    """Collects each proposal's logits by its seed, and lets it go on however unsure it is."""
    seen = {}

    def grow(proposals, next_logits, draw):
        def watched(logits, settings, positions):
            for row, sampling in zip(to_host(logits), settings, strict=True):
                seen.setdefault(sampling.seed, []).append(row.copy())
            return draw(logits, settings, positions)

        proposal.grow(proposals, next_logits, watched)

    with (
        patch.object(mtp_proposer, "grow", grow),
        patch.object(proposal, "_MIN_CONFIDENCE", 1e-300),
    ):
        yield seen


def part(tokens, start, stop, pages=range(32), draft_tokens=(), count=0, seed=0, slot=0):
    """A chunk of `tokens`, which samples if it reaches their end, and then asks for `count` draft tokens."""
    length = stop - start + len(draft_tokens)
    chunk = SequenceChunk(
        position=start,
        length=length,
        pages=pages[: pages_for(start + length)],
        draft_tokens=draft_tokens,
        preceding_tokens=tokens[max(0, start - 3) : start],
        state=StateSlots(source=slot, target=slot, position=start),
        sampling=Sampling(temperature=1, top_p=1, seed=seed, return_logits=True)
        if stop == len(tokens)
        else None,
    )
    if count:
        chunk.draft.count = count
    return chunk, [*tokens[start:stop], *draft_tokens]


@functools.cache
def predictable_gguf(case):
    """Returns a model whose next token follows mostly from its last, and whose head knows how.

    All blocks add little, and the head's projection passes on the token's embedding and little of the state.
    """

    def edit(_, tensors):
        for name, values in tensors.items():
            if any(role in name for role in ("attn_output", "ssm_out", "ffn_down")):
                tensors[name] = values * 0.02
            elif "nextn.eh_proj" in name:
                tensors[name] = np.eye(*values.shape, dtype=np.float32) + 0.02 * values
            elif "nextn.enorm" in name:
                tensors[name] = np.ones_like(values)
            elif "nextn.shared_head_norm" in name:
                tensors[name] = tensors["output_norm.weight"]
        tensors["output.weight"] = tensors["output.weight"] * 8

    return rewrite(tiny_gguf(case), tiny_gguf(case).with_name("predictable.gguf"), edit)
