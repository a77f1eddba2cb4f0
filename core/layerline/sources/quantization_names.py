"""Finds the files that the name of a quantisation means, such as `IQ2_XXS` in `hf://ORG/REPO:IQ2_XXS`."""

import re
from collections.abc import Sequence

from layerline.sources.split_gguf import whole_name

# Publishers spell each of these in several ways.
_SPELLINGS = (("F8", "FP8", "F8_E4M3"), ("MXFP4", "MXFP4_MOE"))


def files_in(quantization: str, files: Sequence[str]) -> list[str]:
    """Returns the files whose names end in `quantization` or, if none does, in another spelling of it.

    Unsloth's `UD-IQ1_M` is another mix than `IQ1_M`, so the shorter name means it only if it is alone.
    """
    spellings = next((names for names in _SPELLINGS if quantization.upper() in names), ())
    found = _ending_in([quantization], files) or _ending_in(spellings, files)
    dynamic = _ending_in([f"UD-{quantization}"], found)
    return [file for file in found if file not in dynamic] or found


def _ending_in(names: Sequence[str], files: Sequence[str]) -> list[str]:
    endings = [re.compile(rf"(^|[-_./]){re.escape(name)}\.gguf$", re.IGNORECASE) for name in names]
    return [file for file in files if any(ending.search(whole_name(file)) for ending in endings)]
