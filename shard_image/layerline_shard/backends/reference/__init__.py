"""The back end `reference`, which runs the ops in plain torch on any device."""
