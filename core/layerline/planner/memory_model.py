"""Estimates the most memory that a shard takes for a range of layers."""

from collections.abc import Collection
from functools import cached_property
from itertools import accumulate

from layerline.models.expert_streaming import PINNED_PIECES, piece_bytes_for, streaming_workspace_bytes
from layerline.models.mtp_head import SCRATCH_PAGES
from layerline.models.profile import ModelProfile, PartProfile
from layerline.protocol.plan import MAX_PENDING_TOKENS, PAGE_TOKENS, MemoryEstimate, Sizing, pages_for
from layerline.protocol.shard_state import BackendName

# In a pod, the kubelet sets this variable to the bytes that the scheduler has set aside for the shard.
REQUEST_VARIABLE = "LAYERLINE_MEMORY_REQUEST"

_FLOAT = 4
# gRPC, protobuf and Python each copy a step's activations in and out, and a step or two wait their turn.
_ACTIVATION_COPIES = 12
# A load buffers this much, and beyond it only in the memory of the weights that it has yet to repack.
READ_AHEAD_BYTES = 8 << 20
# This covers that, the header, gRPC's threads and the sampler's rows.
_FIXED_BYTES = READ_AHEAD_BYTES + (16 << 20)
# This covers attention's queries, scores and unmerged segments, whatever the context.
_FLOATS_PER_THREAD = 1 << 18
_WIDENED_KV_COPIES = 2
# The MTP head's inputs are copied, shifted, embedded and joined.
_MTP_HIDDEN_COPIES = 10
_REFERENCE_STATE_COPIES = 4
_REFERENCE_CHUNK_BYTES = 160 << 20
# A GPU has the logits twice more for its graphs, once more with penalties, and then counts and masks.
_FURTHER_LOGIT_BYTES = 17
_GRAPH_STREAM_BUFFERS = 3
_MOST_HOST_PRODUCT_ROWS = 1024
# This covers rows that are being repacked, and the partial sums of kernels that are cut up to fill a card.
_TRITON_SCRATCH_BYTES = 160 << 20
# After the probe, the driver takes this much for kernels' code and graphs. In a TP group, NCCL adds buffers.
DRIVER_BYTES = 256 << 20
_NCCL_BYTES = 512 << 20
# After the probe, a GPU's process adds a compiler, kernels' libraries and pinned buffers on the host.
GPU_HOST_GROWTH_BYTES = 1 << 30
GPU_READ_AHEAD_BYTES = GPU_HOST_GROWTH_BYTES // 4  # what a load without a disk cache buffers, out of that
# A stage passes activations to the next worker of its pod through a ring of at most this size on its device.
# It holds two of the largest steps that the planner chooses.
DEVICE_LINK_BYTES = 66 << 20


def headroom(limit: int) -> int:
    """Returns the bytes of a memory limit that are left for page tables, socket buffers and program code."""
    return (32 << 20) + limit // 100


def _power_of_two(count: int) -> int:
    """Returns the least power of two that is no less than `count`."""
    return 1 << max(0, count - 1).bit_length()


def _cache_bytes(layer: PartProfile, sizing: Sizing) -> int:
    """Returns a layer's part of the cache groups' pools."""
    windows = layer.window_token_bytes * (sizing.window_pages or sizing.pages)
    return (
        layer.full_token_bytes * sizing.pages + windows
    ) * PAGE_TOKENS + layer.state_bytes * sizing.state_slots


class MemoryModel:
    """Gives the bytes that any range of one model's layers takes, under one sizing."""

    def __init__(self, profile: ModelProfile, sizing: Sizing) -> None:
        self._profile = profile
        self._sizing = sizing
        self._mtp = profile.mtp if sizing.mtp else None
        self._weights = [0, *accumulate(layer.weight_bytes for layer in profile.layers)]
        self._kv = [0, *accumulate(_cache_bytes(layer, sizing) for layer in profile.layers)]
        self._widest_state = max(layer.state_bytes for layer in profile.layers)

    def weights(self, start: int, end: int) -> int:
        """Returns the bytes of the layers. The first stage adds the embedding, and the last the head."""
        first, last = start == 0, end == len(self._profile.layers)
        embedding = first and not (last and self._profile.tied)
        return (
            self._weights[end]
            - self._weights[start]
            + embedding * self._profile.embedding_bytes
            + last
            * (self._profile.head.weight_bytes + self._profile.draft.weight_bytes + self.mtp_weights(start))
        )

    def mtp_weights(self, start: int) -> int:
        """Returns the bytes that the MTP head adds to the weights of a last stage that starts at `start`."""
        return self._mtp.weight_bytes + (start > 0) * self._mtp.embedding_bytes if self._mtp else 0

    def kv(self, start: int, end: int) -> int:
        """Returns the bytes of the layers' KV and recurrent state, with any proposer's if they are last."""
        proposer = self._profile.draft.kv_bytes
        if self._mtp:
            proposer += self._mtp.kv_bytes_per_token * (self._sizing.pages + SCRATCH_PAGES) * PAGE_TOKENS
        return self._kv[end] - self._kv[start] + (start < end == len(self._profile.layers)) * proposer

    def workspace(self, end: int, backend: BackendName, threads: int) -> int:
        """Returns the bytes that a step needs while it runs, on a stage whose layers stop at `end`."""
        model, sizing = self._profile, self._sizing
        row = _ACTIVATION_COPIES * model.hidden + 2 * model.attention_width + 2 * model.feed_forward
        floats = sizing.step_tokens * row + threads * _FLOATS_PER_THREAD
        if end == len(model.layers):
            floats += sizing.step_rows * model.vocabulary + model.draft.workspace_floats
            if self._mtp:
                rows = sizing.step_tokens + (backend == "triton") * sizing.step_rows
                state = model.hidden + self._mtp.further_state_floats
                floats += rows * (_MTP_HIDDEN_COPIES * state + self._mtp.width)
        if model.ranks > 1:
            # A rank holds every rank's share of a sum, and its own logits beside those of all ranks.
            floats += sizing.step_tokens * (model.ranks + 2) * model.hidden
            floats += (end == len(model.layers)) * sizing.step_rows * model.vocabulary // model.ranks
        if backend == "triton":
            return floats * _FLOAT + self._triton_bytes(row, last=end == len(model.layers))
        if backend == "reference":
            # This backend keeps more intermediate results, and widens one sequence's KV to float32.
            seen = min(sizing.context, model.window + sizing.step_tokens + 2 * PAGE_TOKENS)
            widened = max(sizing.context * model.kv_width, seen * model.window_kv_width)
            floats = 2 * floats + _WIDENED_KV_COPIES * widened
            states = _REFERENCE_STATE_COPIES * self._widest_state
            return floats * _FLOAT + states + _FIXED_BYTES + _REFERENCE_CHUNK_BYTES
        return floats * _FLOAT + _FIXED_BYTES

    def _triton_bytes(self, row: int, *, last: bool) -> int:
        """Returns what a GPU adds to a step's activations, of which a token has `row` floats."""
        model, sizing = self._profile, self._sizing
        rows = sizing.step_rows
        # Graphs keep their own rows, for two kinds of step on a last stage.
        floats = (1 + last) * rows * (row + _GRAPH_STREAM_BUFFERS * model.hidden)
        floats += sizing.step_tokens * model.feed_forward  # Every product has its input once more.
        if self._widest_state:  # The recurrence gathers each chunk's pending tokens, for graphs too.
            floats += 2 * MAX_PENDING_TOKENS * rows * model.attention_width
        page_tables = (
            4 * (sizing.sequence_slots + rows) * pages_for(sizing.context) * (1 + bool(model.window))
        )
        ending = _FURTHER_LOGIT_BYTES * rows * model.vocabulary if last else DEVICE_LINK_BYTES
        fixed = _TRITON_SCRATCH_BYTES + DRIVER_BYTES + (model.ranks > 1) * _NCCL_BYTES
        return floats * _FLOAT + page_tables + ending + fixed

    @cached_property
    def staging(self) -> int:
        """The bytes that a card needs to stream experts from host memory."""
        if not (self._piece_bytes and (experts := self._profile.experts)):
            return 0
        sizes = self._sizing.step_tokens, experts.used, experts.width, experts.inner
        return streaming_workspace_bytes(self._piece_bytes, *sizes)

    @cached_property
    def _piece_bytes(self) -> int:
        experts = self._profile.experts
        if not (experts and any(layer.streamed for layer in self._profile.layers)):
            return 0
        return piece_bytes_for(experts.matrix_bytes, experts.width * experts.inner)

    def host_workspace(self, threads: int) -> int:
        """Returns the host memory that a step needs for experts there, beside their weights."""
        if not (experts := self._profile.experts):
            return 0
        tokens, width, inner = self._sizing.step_tokens, experts.width, experts.inner
        # Torch rounds the pinned rows up, and keeps the buffers that they have outgrown.
        pinned = 8 * max(256, _power_of_two(tokens)) * (width + experts.used)
        products = min(tokens, _MOST_HOST_PRODUCT_ROWS) * experts.used * (width + inner + max(width, inner))
        return (pinned + products + threads * _FLOATS_PER_THREAD) * _FLOAT + PINNED_PIECES * self._piece_bytes

    def on_host(self, host_experts: Collection[int], threads: int) -> int:
        """Returns the host memory that a GPU takes if these layers' experts are there."""
        weights = sum(self._profile.layers[index].host_bytes for index in host_experts)
        return weights and weights + self.host_workspace(threads)

    def off_card(self, host_experts: Collection[int]) -> int:
        """Returns how much less a card takes if these layers' experts are in host memory."""
        weights = sum(self._profile.layers[index].expert_bytes for index in host_experts)
        return weights and weights - self.staging

    def overlap(self, old: range, new: range) -> int:
        """Returns the bytes of weights and KV of a shard that holds both ranges at once."""
        if old and new and max(old.start, new.start) <= min(old.stop, new.stop):
            old, new = range(0), range(min(old.start, new.start), max(old.stop, new.stop))
        return sum(self.weights(r.start, r.stop) + self.kv(r.start, r.stop) for r in (old, new) if r)

    def estimate(
        self,
        start: int,
        end: int,
        process: int,
        backend: BackendName,
        threads: int,
        host_experts: Collection[int] = (),
        host_threads: int = 0,
    ) -> MemoryEstimate:
        staging = self.staging if host_experts else 0
        return MemoryEstimate(
            process=process,
            weights=self.weights(start, end) - self.off_card(host_experts) - staging,
            kv=self.kv(start, end),
            workspace=self.workspace(end, backend, threads) + staging,
            host=self.on_host(host_experts, host_threads),
        )
