"""Which of a repository's files the name of a quantisation chooses."""

import pytest

from layerline.sources.quantization_names import files_in

PARTS = "UD-IQ2_XXS/m-UD-IQ2_XXS-00001-of-00003.gguf"
NAMES = "IQ1_M UD-IQ1_M IQ2_XS TQ1_0 Q1_0 TQ2_0 Q2_0 NVFP4 F8_E4M3 MXFP4_MOE BF16"
FILES = [PARTS, *(f"m-{name}.gguf" for name in NAMES.split())]


@pytest.mark.parametrize("name", NAMES.split())
def test_a_files_own_name_chooses_it_alone(name):
    assert files_in(name, FILES) == files_in(name.lower(), FILES) == [f"m-{name}.gguf"]


def test_another_name_chooses_it_where_no_file_has_that_name():
    assert files_in("IQ2_XXS", FILES) == files_in("UD-IQ2_XXS", FILES) == [PARTS]
    assert files_in("F8", FILES) == files_in("fp8", FILES) == ["m-F8_E4M3.gguf"]
    assert files_in("MXFP4", FILES) == ["m-MXFP4_MOE.gguf"]
    assert files_in("FP8", [*FILES, "m-FP8.gguf"]) == ["m-FP8.gguf"]
    assert files_in("F16", FILES) == files_in("UD-Q2_0", FILES) == []
