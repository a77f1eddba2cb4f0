"""The fused ops that layers are written in: their interface, and a back end for each kind of device."""
