"""The fused ops that layers are written in: their interface, and a backend for each kind of device."""
