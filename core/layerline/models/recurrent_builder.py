"""Lays out each kind of recurrent block from a GGUF's keys and tensors, under llama.cpp's names."""

import math

from layerline.models.features import Gating, StateRule, StateShape
from layerline.models.layer_builder import HEAD_SIZE_MULTIPLE, MAX_HEADS, LayerBuilder
from layerline.models.metadata_reader import invalid, unsupported
from layerline.models.projection import Projection, consecutive, interleaved
from layerline.models.recurrent import Recurrent

MAX_STATE_SIZE = 256  # of one head's key or value
MIN_CONV_WIDTH, MAX_CONV_WIDTH = 2, 8


def gated_delta_net(model: LayerBuilder, layer: int, *, tiled: bool) -> Recurrent:
    """Lays out Qwen's block. Qwen3-Next's files keep some projections together, a key head after another."""
    shape = _ssm_shape(model, StateRule.DELTA)
    values, sharing = shape.heads * shape.value_size, shape.heads // shape.key_heads
    if not tiled and model.holds(layer, "ssm_in.weight"):
        together = model.unbiased(layer, "ssm_in", shape.conv_channels + values, model.hidden)
        *channels, gate = interleaved(together, *[shape.key_size] * 2, *[sharing * shape.value_size] * 2)
    else:
        *channels, gate = _joined_or_apart(
            model, layer, "attn_qkv_gate", attn_qkv=shape.conv_channels, attn_gate=values
        )
    if tiled:
        beta, decay = _joined_or_apart(
            model, layer, "ssm_beta_alpha", ssm_beta=shape.heads, ssm_alpha=shape.heads
        )
    else:
        beta, decay = interleaved(
            model.unbiased(layer, "ssm_ba", 2 * shape.heads, model.hidden), sharing, sharing
        )
    return Recurrent(
        norm=model.input_norm(layer, "attn_norm"),
        shape=shape,
        channels=tuple(channels),
        gate=gate,
        decay=decay,
        beta=beta,
        conv=(model.squeezed(layer, "ssm_conv1d.weight", shape.conv_channels, shape.conv_width),),
        decay_bias=model.part(layer, "ssm_dt.bias", shape.heads),
        decay_rate=model.squeezed(layer, "ssm_a", shape.heads),
        output_norm=model.norm(layer, "ssm_norm", shape.value_size),
        output=model.unbiased(layer, "ssm_out", model.hidden, values),
        tiled=tiled,
    )


def _joined_or_apart(model: LayerBuilder, layer: int, joined: str, **widths: int) -> tuple[Projection, ...]:
    """Returns the projections of these roles, which newer files keep one after another in one tensor."""
    if model.holds(layer, f"{joined}.weight"):
        return consecutive(
            model.unbiased(layer, joined, sum(widths.values()), model.hidden), *widths.values()
        )
    return tuple(model.unbiased(layer, role, width, model.hidden) for role, width in widths.items())


def kimi_delta_attention(model: LayerBuilder, layer: int) -> Recurrent:
    """Lays out Kimi's block, whose decay, and in most files its gate, have the rank of a head's size."""
    size = model.count("kda.head_dim")
    shape = _checked(model, StateRule.CHANNEL_DELTA, model.heads, model.heads, size, size)
    width, whole_gate = shape.heads * size, model.holds(layer, "ssm_g.weight")
    if model.holds(layer, "attn_qkv.weight"):
        channels: tuple[Projection, ...] = (model.unbiased(layer, "attn_qkv", 3 * width, model.hidden),)
    else:
        channels = tuple(model.unbiased(layer, f"attn_{part}", width, model.hidden) for part in "qkv")
    return Recurrent(
        norm=model.input_norm(layer, "attn_norm"),
        shape=shape,
        channels=channels,
        gate=model.unbiased(layer, *(("ssm_g", width) if whole_gate else ("ssm_g_a", size)), model.hidden),
        gate_up=None if whole_gate else model.unbiased(layer, "ssm_g_b", width, size),
        decay=model.unbiased(layer, "ssm_f_a", size, model.hidden),
        decay_up=model.unbiased(layer, "ssm_f_b", width, size),
        beta=model.unbiased(layer, "ssm_beta", shape.heads, model.hidden),
        conv=tuple(model.squeezed(layer, f"ssm_conv1d_{p}.weight", width, shape.conv_width) for p in "qkv"),
        decay_bias=model.part(layer, "ssm_dt.bias", width),
        decay_rate=model.squeezed(layer, "ssm_a", shape.heads),
        output_norm=model.norm(layer, "ssm_norm", size),
        output=model.unbiased(layer, "attn_output", model.hidden, width),
        gating=Gating.SIGMOID,
        decay_floor=_decay_floor(model),
    )


def _decay_floor(model: LayerBuilder) -> float:
    key = "kda.gate_lower_bound"
    floor = model.value(key, -math.inf)
    if type(floor) not in (int, float) or not floor < 0:
        raise invalid(f"{model.name}.{key} must be a negative number, not {floor!r:.60}")
    return float(floor) if math.isfinite(floor) else 0.0


def mamba2(model: LayerBuilder, layer: int) -> Recurrent:
    """Lays out a Mamba-2 block, whose groups are the key heads."""
    shape = _ssm_shape(model, StateRule.MAMBA2)
    values, groups = shape.heads * shape.value_size, shape.key_heads
    widths = values, shape.conv_channels, shape.heads
    together = model.unbiased(layer, "ssm_in", sum(widths), model.hidden)
    gate, channels, decay = consecutive(together, *widths)
    biased = model.holds(layer, "ssm_conv1d.bias")
    return Recurrent(
        norm=model.input_norm(layer, "attn_norm"),
        shape=shape,
        channels=(channels,),
        gate=gate,
        decay=decay,
        beta=None,
        conv=(model.squeezed(layer, "ssm_conv1d.weight", shape.conv_channels, shape.conv_width),),
        conv_bias=model.part(layer, "ssm_conv1d.bias", shape.conv_channels) if biased else None,
        decay_bias=model.part(layer, "ssm_dt.bias", shape.heads),
        decay_rate=model.squeezed(layer, "ssm_a", shape.heads),
        skip=model.squeezed(layer, "ssm_d", shape.heads),
        output_norm=model.squeezed(layer, "ssm_norm.weight", groups, values // groups),
        output=model.unbiased(layer, "ssm_out", model.hidden, values),
        gate_first=True,
    )


def _ssm_shape(model: LayerBuilder, rule: StateRule) -> StateShape:
    """Reads the `ssm` keys, in which llama.cpp gives the number of heads as the time step's rank."""
    heads, values = model.count("ssm.time_step_rank", most=MAX_HEADS), model.count("ssm.inner_size")
    if values % heads:
        raise invalid(f"{model.name}.ssm.inner_size is {values}, which {heads} heads cannot share evenly")
    key_heads, key_size = model.count("ssm.group_count"), model.count("ssm.state_size")
    return _checked(model, rule, heads, key_heads, key_size, values // heads)


def _checked(
    model: LayerBuilder, rule: StateRule, heads: int, key_heads: int, key_size: int, value_size: int
) -> StateShape:
    shape = StateShape(rule, heads, key_heads, key_size, value_size, model.count("ssm.conv_kernel"))
    if fault := shape_fault(shape):
        raise unsupported(fault)
    return shape


def shape_fault(shape: StateShape) -> str | None:
    """Returns why the ops cannot run a state of this shape, or None if they can."""
    if shape.heads % shape.key_heads:
        return f"the recurrent layers' {shape.heads} heads cannot share {shape.key_heads} key heads evenly"
    for size in (shape.key_size, shape.value_size):
        if size % HEAD_SIZE_MULTIPLE or size > MAX_STATE_SIZE:
            return (
                f"the recurrent layers' head size is {size}, "
                f"not a multiple of {HEAD_SIZE_MULTIPLE} up to {MAX_STATE_SIZE}"
            )
    if not MIN_CONV_WIDTH <= shape.conv_width <= MAX_CONV_WIDTH:
        return f"the convolution spans {shape.conv_width} tokens, not {MIN_CONV_WIDTH} to {MAX_CONV_WIDTH}"
    return None
