"""The table that tells the sampling kernels what to do with each row of logits.

It is int32, with COLUMNS words for each row. The biases and masks come after the last row.
"""

import triton
import triton.language as tl

SEED_LOW = tl.constexpr(0)
SEED_HIGH = tl.constexpr(1)
TOP_K = tl.constexpr(2)
# These seven are the bits of a float32.
SCALE = tl.constexpr(3)  # log2(e) / temperature, or 0 for the likeliest token
LOG_MIN_P = tl.constexpr(4)  # to base 2, and at least -NEGLIGIBLE_BITS
TOP_P = tl.constexpr(5)
TYPICAL_P = tl.constexpr(6)
REPETITION = tl.constexpr(7)
FREQUENCY = tl.constexpr(8)
PRESENCE = tl.constexpr(9)
POSITION = tl.constexpr(10)  # where the new token will stand in its sequence
SLOT = tl.constexpr(11)  # the entry of `last_tokens` that takes it, or 0 for none
NUM_ACCEPTED = tl.constexpr(12)  # how many of the rows before this one have its chunk's draft tokens
NUM_BIASES = tl.constexpr(13)
BIASES = tl.constexpr(14)  # where in the table they start, each as a token and a float32
# These five are -1 where they do not apply.
COUNTS = tl.constexpr(15)  # the row of the penalty counts
MASK = tl.constexpr(16)  # where in the table the mask starts
DRAFT = tl.constexpr(17)  # the draft token that this row's token must equal for the next row to count
TARGET = tl.constexpr(18)  # the token to score, in a row that is not sampled
ALTERNATIVES = tl.constexpr(19)  # how many of the likeliest tokens to score, in a row that is scored
COLUMNS = tl.constexpr(20)

# A token is never drawn if its chance is below the likeliest token's by this power of two, as on the host.
NEGLIGIBLE_BITS = tl.constexpr(31)
# An entry of the counts is a uint16: 0 for a token that was not seen, and else 1 + its count, up to this.
MAX_COUNT_ENTRY = tl.constexpr(0xFFFF)


@triton.jit
def float_at(address):
    return tl.load(address).to(tl.float32, bitcast=True)


@triton.jit
def is_processed(settings):
    """Returns whether the row has biases, penalties or a mask."""
    biased = tl.load(settings + NUM_BIASES) > 0
    return biased | (tl.load(settings + COUNTS) >= 0) | (tl.load(settings + MASK) >= 0)
