"""Says whether a model's multi-token prediction (MTP) head can be run, and what it reads and keeps."""

from layerline.models.cache_spec import CacheGroup
from layerline.models.draft_model import MAX_SEQUENCES
from layerline.models.features import KvShape
from layerline.models.gguf_header import TensorInfo
from layerline.models.layer_builder import HEAD_SIZE_MULTIPLE
from layerline.models.layout import Architecture, MultiTokenPredictor
from layerline.protocol.plan import MAX_DRAFT_TOKENS, pages_for

# A proposal may run past its sequence's last page, into so many pages that belong to no sequence.
SCRATCH_PAGES_EACH = pages_for(MAX_DRAFT_TOKENS)
SCRATCH_PAGES = MAX_SEQUENCES * SCRATCH_PAGES_EACH


def mtp_obstacle(model: Architecture) -> str | None:
    """Returns why a model's MTP head cannot be run, or None if it can or if there is none."""
    if not model.mtp:
        return None
    if model.ranks > 1:
        return "it does not run under tensor parallelism"
    # All the head's caches go by the page numbers of the model's full-attention layers.
    groups = {cache.group for cache in model.mtp.layer.caches}
    if not groups or CacheGroup.STATE in groups or CacheGroup.FULL not in model.cache_groups:
        return "it needs attention in itself, and full attention in one of the model's layers"
    # Leaving a page out of its attention would shift such rows onto slots that another client has written.
    if any(kv.page_stride > 1 for kv in mtp_kv_shapes(model.mtp)):
        return "it pools keys over more than a page of tokens"
    return None


def runnable_mtp(model: Architecture) -> MultiTokenPredictor | None:
    """Returns the model's MTP head, if it has one that can be run."""
    return None if mtp_obstacle(model) else model.mtp


def mtp_kv_shapes(head: MultiTokenPredictor) -> list[KvShape]:
    """Returns the shapes of a runnable head's caches, which are all paged."""
    return [cache.shape for cache in head.layer.caches if isinstance(cache.shape, KvShape)]


def hidden_state_width(model: Architecture) -> int:
    """Returns the floats that the head takes from the model for one token."""
    return model.residual_width if model.mtp and model.mtp.head_connection else model.hidden


def hidden_state_shape(model: Architecture) -> KvShape:
    """Returns the shape of a cache in which a page has room for one of the model's hidden states."""
    share = HEAD_SIZE_MULTIPLE * pages_for(-(-hidden_state_width(model) // HEAD_SIZE_MULTIPLE))
    return KvShape.of_rows(share, exact=True)


def mtp_tensors(head: MultiTokenPredictor) -> list[TensorInfo]:
    """Returns every tensor that the head reads, which may include the model's embedding and output."""
    ends = filter(None, (head.embedding, head.output_norm, head.output, head.output_scale))
    connection = head.head_connection.tensors if head.head_connection else ()
    return list(dict.fromkeys([*head.stored.values(), *ends, *connection]))
