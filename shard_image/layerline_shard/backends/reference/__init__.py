"""The `reference` backend, which runs the ops in plain torch on any device."""
