"""How each family of models writes tool calls and reasoning: to read them, and to enforce them."""
