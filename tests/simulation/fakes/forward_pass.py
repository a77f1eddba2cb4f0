"""What a fake shard does to a step. `kv` maps each layer and page to the keys written there so far."""

from array import array

from layerline.protocol.plan import MAX_STEP_CHUNKS, PAGE_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import Sample, StepResult
from simulation.fakes.model import key_of, output_of, repeated_token, token_of


def step_cost(step):
    """Returns the cost of a step, where that of a step with one token is 1."""
    return (31 + sum(chunk.length for chunk in step.chunks)) / 32


def run_step(step, layers, version, kv, pool_pages, layer_seconds):
    """Returns the step for the next stage, or its result if it ends here."""
    assert sum(1 + len(chunk.draft_tokens) for chunk in step.chunks) <= MAX_STEP_CHUNKS
    final = step.stop_layer or len(version.profile.layers)
    for cache in kv.values() if step.free_pages else ():
        for page in step.free_pages:
            cache.pop(page, None)
    for source, target in step.moved_pages.items():
        assert max(source, target) < pool_pages, "a page moves after the pool has shrunk"
        for layer in layers:
            kv[layer][target] = kv[layer].get(source, [])
    if not step.chunks:
        return step if layers.stop < final else StepResult(id=step.id)

    rows = list(step.tokens) if layers.start == 0 else array("q", step.activations).tolist()
    samples, first = [], 0
    for chunk in step.chunks:
        position, length, pages = chunk.position, chunk.length, list(chunk.pages)
        assert length and len(pages) == pages_for(position + length), "a chunk has the wrong number of pages"
        assert max(pages) < pool_pages, "a page is outside the pool"
        for layer in range(layers.start, min(layers.stop, final)):
            _attend(kv[layer], version.number, layer, pages, position, rows, range(first, first + length))
        first += length
        samples.append(_sample(chunk, rows[first - 1 - len(chunk.draft_tokens) : first]))
    step.layer_seconds.append(layer_seconds)
    step.stage_seconds.append(layer_seconds * len(layers) * step_cost(step))
    if layers.stop >= final:
        if version.flaw == "not-finite":
            samples = [Sample(error="not finite") for _ in samples]
        return StepResult(
            id=step.id, samples=samples, layer_seconds=step.layer_seconds, stage_seconds=step.stage_seconds
        )
    step.activations = array("q", rows).tobytes()
    return step


def _sample(chunk, rows):
    if not chunk.HasField("sampling"):
        return Sample()
    seed, first = chunk.sampling.seed, chunk.position + chunk.length - len(chunk.draft_tokens)
    drawn = [token_of(row, seed, first + index) for index, row in enumerate(rows)]
    accepted = next(index for index, token in enumerate([*chunk.draft_tokens, None]) if token != drawn[index])
    assert not chunk.HasField("draft") or len(chunk.draft.history) == first, "the draft has the wrong history"
    draft = [repeated_token(seed, first + accepted + 1 + index) for index in range(chunk.draft.count)]
    return Sample(token=drawn[accepted], accepted=accepted, draft=draft, draft_seconds=1e-3 * len(draft))


def _attend(cache, weights, layer, pages, position, rows, indices):
    keys = []
    for page in pages[: pages_for(position)]:
        keys += cache.get(page, ())
    assert len(keys) >= position, "a chunk starts past the positions that this shard has seen"
    del keys[position:]
    total = sum(keys)
    for index in indices:
        keys.append(key_of(rows[index], weights, layer, len(keys)))
        total += keys[-1]
        rows[index] = output_of(rows[index], total)
    for number in range(position // PAGE_TOKENS, len(pages)):
        written = keys[number * PAGE_TOKENS : (number + 1) * PAGE_TOKENS]
        cache[pages[number]] = written + cache.get(pages[number], [])[len(written) :]
