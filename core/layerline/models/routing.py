"""Reads how a model chooses its experts, from the keys that DeepSeek's models brought in."""

from dataclasses import replace

from layerline.models.features import ExpertRouting, ExpertScoring
from layerline.models.layer_builder import LayerBuilder
from layerline.models.metadata_reader import invalid

# These are the values of `expert_gating_func`.
_SCORINGS = {1: ExpertScoring.SOFTMAX, 2: ExpertScoring.SIGMOID, 4: ExpertScoring.SQRT_SOFTPLUS}


def read_routing(
    model: LayerBuilder,
    *,
    sigmoid: bool,
    normalize: bool = False,
    groups: tuple[int, int] = (1, 1),
    layer: int | None = None,
) -> ExpertRouting:
    """Returns the routing. The arguments are what the architecture assumes where the file is silent.

    `groups` has the number of groups, and how many of them a token uses. `layer` is for
    an architecture whose layers may use different numbers of experts.
    """
    routing = model.routing(layer)
    scoring = _SCORINGS[model.one_of("expert_gating_func", 2 if sigmoid else 1, *_SCORINGS)]
    count = model.count("expert_group_count", groups[0], least=0) or 1
    used = model.count("expert_group_used_count", min(groups[1], count), least=0, most=count) or count
    best, size = 1 if scoring is ExpertScoring.SOFTMAX else 2, routing.experts // count
    if routing.experts % count or used * size < routing.used or (count > 1 and size < best):
        raise invalid(
            f"{routing.used} of {routing.experts} experts cannot come from {used} of {count} groups"
        )
    return replace(
        routing,
        scoring=scoring,
        normalize=model.one_of("expert_weights_norm", normalize, not normalize),
        scale=model.amount("expert_weights_scale", 1.0),
        groups=count,
        groups_used=used,
        group_best=best,
    )
