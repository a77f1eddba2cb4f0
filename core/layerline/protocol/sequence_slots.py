"""Defines the numbers with a special meaning in steps that name sequence slots. See layerline.proto."""

# In a step's tokens, this stands for the token that the chunk's slot sampled last.
LAST_SAMPLED = 0xFFFF_FFFF


def stamp_of(step_id: int) -> int:
    """Returns the number by which a later chunk says that it follows this step. It is never 0."""
    return 1 + (step_id - 1) % 0xFFFF_FFFF
