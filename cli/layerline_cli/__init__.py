"""The `layerline` command. Each command imports what it needs, so that no part pays for another."""
