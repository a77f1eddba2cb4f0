"""What is compared with llama.cpp: the models and set-ups, their measures, and the ratio aimed at."""

from collections.abc import Callable
from dataclasses import dataclass

import measures

LONG = 4096


@dataclass(frozen=True)
class Cell:
    """One measure, with the ratio to llama.cpp that it should reach."""

    name: str
    title: str
    measure: Callable
    target: float = 1.0
    clients: int = 0  # none for a prefill
    position: int = 0  # of the tokens that are decoded, on average
    bandwidth_target: float | None = None
    most_rounds: int | None = None


@dataclass(frozen=True)
class Row:
    """One model on some number of shards, with the measures to take of it."""

    title: str
    model: str
    cells: list[Cell]
    shards: int = 1


def usual(targets=(1.0, 1.0, 1.0), *, alone=48, together=16, bandwidth_target=None):
    prefill, one, eight = targets
    return [
        Cell("prefill", "512-token prefill", measures.prefill(512), prefill),
        Cell("decode", "Decode, 1 client", measures.decode(1, alone), one, 1, alone // 2, bandwidth_target),
        Cell("batch", "Decode, 8 clients", measures.decode(8, together), eight, 8, together // 2),
    ]


MAIN = {
    "one": Row("1.7B Q4_K_M, 2 threads", "1.7B-Q4_K_M.gguf", usual((1.3, 1.3, 1.8), bandwidth_target=0.85)),
    "two": Row("1.7B Q4_K_M, 2 shards or RPC workers", "1.7B-Q4_K_M.gguf", usual((2.3, 1.2, 5.0)), shards=2),
}
OTHERS = {
    "q4_0": Row("1.7B Q4_0", "1.7B-Q4_0.gguf", usual()),
    "q8_0": Row("1.7B Q8_0", "1.7B-Q8_0.gguf", usual(alone=32)),
    "small": Row("135M Q8_0", "135M-Q8_0.gguf", usual(alone=128, together=64)),
    "experts": Row("Random experts", "random-experts.gguf", usual(alone=128, together=32)),
    "context": Row(
        f"1.7B Q4_K_M, {LONG:,} tokens of context",
        "1.7B-Q4_K_M.gguf",
        [
            Cell("prefill", f"{LONG:,}-token prefill", measures.prefill(LONG), most_rounds=1),
            Cell("decode", "Decode, 1 client", measures.decode_after(LONG, 24), clients=1, position=LONG),
        ],
    ),
}
# random_families.py writes these.
FAMILIES = {
    name: Row(f"Random {shape}", f"random-{name}.gguf", usual((1.5, 1.3, 2.5)))
    for name, shape in [
        ("qwen35", "Qwen3.5-2B"),
        ("qwen35moe", "Qwen3.5-35B-A3B, 8 layers"),
        ("gemma4", "Gemma 4 E2B"),
    ]
}
LOW_BIT = {
    kind.lower(): Row(f"1.7B {kind}", f"SmolLM2-1.7B-{kind}.gguf", usual((2.0, 2.0, 5.5)))
    for kind in ("IQ1_M", "IQ2_XXS", "IQ3_S")
}
ROWS = MAIN | OTHERS | FAMILIES | LOW_BIT
