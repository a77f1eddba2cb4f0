"""What a fake shard does to a step. `kv` has each layer's cache, and `pools` their sizes."""

from array import array
from collections import Counter

from layerline.protocol.plan import DEFAULT_STEP_ROWS, pages_for
from layerline.protocol.proto.layerline_pb2 import Sample, Score, StepResult
from simulation.fakes.layer_caches import run_layer
from simulation.fakes.model import penalized, repeated_token, token_of


def step_cost(step):
    """Returns the cost of a step, where that of a step with one token is 1."""
    return (31 + len(step.tokens)) / 32


def run_step(step, layers, version, kv, pools, layer_seconds, slots, step_rows=DEFAULT_STEP_ROWS):
    """Returns the step for the next stage, or its result if it ends here."""
    final = step.stop_layer or len(version.profile.layers)
    chunks = slots.whole_chunks(step, step_rows, samples=layers.stop >= final)
    assert sum(1 + len(chunk.draft_tokens) for chunk in chunks) <= step_rows, "a step has too many rows"
    _free_and_move(step, layers, version.profile, kv, pools)
    _check_slots(chunks)
    if not chunks:
        return step if layers.stop < final else StepResult(id=step.id)

    rows = list(step.tokens) if layers.start == 0 else array("q", step.activations).tolist()
    samples, first = [], 0
    for chunk in chunks:
        end, own = chunk.position + chunk.length, rows[first : first + chunk.length]
        assert own and len(chunk.pages) == pages_for(end), "a chunk has the wrong number of pages"
        assert bool(chunk.window_pages) == bool(pools.window_pages), "a chunk is for another plan's pools"
        for layer in range(layers.start, min(layers.stop, final)):
            own = run_layer(kv[layer], version, layer, pools, chunk, own)
        rows[first : first + chunk.length] = own
        first += chunk.length
        if layers.stop >= final:
            samples.append(_sample(chunk, own[-1 - len(chunk.draft_tokens) :]))
            slots.note(chunk, samples[-1])
    step.layer_seconds.append(layer_seconds)
    step.stage_seconds.append(layer_seconds * len(layers) * step_cost(step))
    if layers.stop >= final:
        if version.flaw == "not-finite":
            samples = [Sample(error="not finite") for _ in samples]
        decoded = samples[: len(chunks) - len(step.chunks)]
        return StepResult(
            id=step.id,
            decoded=array("I", [sample.token for sample in decoded]).tobytes(),
            decode_scores=bytes(8 * len(decoded) * max(array("I", step.decodes.alternatives), default=0)),
            decode_errors={index: sample.error for index, sample in enumerate(decoded) if sample.error},
            samples=samples[len(decoded) :],
            layer_seconds=step.layer_seconds,
            stage_seconds=step.stage_seconds,
        )
    step.activations = array("q", rows).tobytes()
    return step


def _sample(chunk, rows):
    scores = [Score() for _ in chunk.scoring.targets]
    if not chunk.HasField("sampling"):
        return Sample(scores=scores)
    seed, first = chunk.sampling.seed, chunk.position + chunk.length - len(chunk.draft_tokens)
    if chunk.sampling.repetition_penalty:
        seen = array("I", chunk.seen.tokens)
        rows = [penalized(row, [*seen, *chunk.draft_tokens[:index]]) for index, row in enumerate(rows)]
    drawn = [token_of(row, seed, first + index) for index, row in enumerate(rows)]
    accepted = next(index for index, token in enumerate([*chunk.draft_tokens, None]) if token != drawn[index])
    assert not chunk.HasField("draft") or len(chunk.draft.history) == first, "the draft has the wrong history"
    draft = [repeated_token(seed, first + accepted + 1 + index) for index in range(chunk.draft.count)]
    scores += [Score()] * (accepted + 1) * chunk.HasField("scoring")
    return Sample(
        token=drawn[accepted], accepted=accepted, draft=draft, draft_seconds=1e-3 * len(draft), scores=scores
    )


def _free_and_move(step, layers, profile, kv, pools):
    freed = step.free_pages, step.free_window_pages, step.free_state_slots
    moved = step.moved_pages, step.moved_window_pages, step.moved_state_slots
    for layer, cache in kv.items() if any(freed) or any(moved) else ():
        group = pools.group_of(profile.layers[layer])
        for page in freed[group]:
            cache.pop(page, None)
        for source, target in moved[group].items() if layer in layers else ():
            assert max(source, target) < pools[group], "a page moves after the pool has shrunk"
            cache[target] = cache.get(source, [])


def _check_slots(chunks):
    """A real backend runs a step's chunks side by side."""
    slots = [chunk.state for chunk in chunks if chunk.HasField("state")]
    uses = Counter(slot for each in slots for slot in {each.source, each.target})
    assert all(uses[each.target] == 1 for each in slots), "a chunk writes a slot that another uses"
