"""The transformer's layers and forward pass, written over a back end's fused ops."""
