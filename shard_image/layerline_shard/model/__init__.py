"""The transformer's layers and forward pass, written over a backend's fused ops."""
