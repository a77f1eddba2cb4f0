"""`layerline perplexity`, which follows llama.cpp's method so that the two can be compared."""

import math
from contextlib import closing
from statistics import fmean, stdev

from layerline.errors import LayerlineError
from layerline_cli.local.cluster import LocalCluster
from layerline_cli.progress import say
from layerline_coordinator.interface.request import GenerationOptions, InferenceRequest
from layerline_coordinator.serving.input_processor import run_tokenizer
from layerline_coordinator.serving.request_stream import RequestStream

_CHUNKS_AT_ONCE = 4


async def report_perplexity(cluster: LocalCluster, text: str, window: int, max_chunks: int | None) -> None:
    """Scores the second half of each window of the text, and prints the perplexity and its error."""
    async with cluster.running():
        served = cluster.coordinator.require_served()
        if window > served.input_tokens:
            raise LayerlineError(
                "InvalidSpec", f"--window must be less than the context, which is {served.context}"
            )
        encode = served.model.tokenizer.encode_prompt
        tokens, bos = await run_tokenizer(served, encode, text), await run_tokenizer(served, encode, "")
        starts = range(0, len(tokens) - window + 1, window)[:max_chunks]
        if not starts:
            raise LayerlineError(
                "InvalidRequest", f"the text has {len(tokens)} tokens, and one --window needs {window}"
            )
        options = GenerationOptions(
            max_tokens=1, temperature=0, cache_prompt=False, alternatives=0, score_from=window // 2 + 1
        )
        losses: list[float] = []
        for first in range(0, len(starts), _CHUNKS_AT_ONCE):
            batch = starts[first : first + _CHUNKS_AT_ONCE]
            chunks = [bos + tokens[start + len(bos) : start + window] for start in batch]
            with closing(RequestStream(cluster.coordinator, InferenceRequest(chunks, options))) as stream:
                await stream.start()
                while stream.num_unfinished:
                    await stream.next()
            losses += [-score.logprob for choice in stream.choices for score in choice.prompt_scores]
            say(f"{first + len(batch)} of {len(starts)} chunks: {math.exp(fmean(losses)):.4f}")
    value = math.exp(fmean(losses))
    error = value * stdev(losses) / math.sqrt(len(losses)) if len(losses) > 1 else math.nan
    print(f"perplexity {value:.4f} +/- {error:.4f} over {len(losses)} tokens")
