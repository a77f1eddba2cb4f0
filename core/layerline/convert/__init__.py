"""Converts a folder in the Hugging Face layout to a GGUF file, without torch."""

from layerline.convert.conversion import CONVERTER_VERSION, QUANTIZATIONS, check_convertible, convert

__all__ = ["CONVERTER_VERSION", "QUANTIZATIONS", "check_convertible", "convert"]
