"""What describes one tiny model, to `checkpoints.save_case` and to the tests that compare its logits."""

from collections.abc import Callable
from typing import NamedTuple

# The tests' text has about 100 tokens, so it runs past these.
WINDOW, ORIGINAL_CONTEXT = 12, 32


class Case(NamedTuple):
    family: str  # the name of transformers' class of settings, less "Config"
    settings: dict
    # These are names in `layout_features.FEATURES`, separated by commas.
    needs: str = ""  # leaving out any one must fail the comparison
    llama_cpp_lacks: str = ""  # where llama.cpp departs from the model's own definition
    wrapper: tuple | None = None  # the family and settings of a model with images that holds this one
    distribution: Callable = lambda name: None  # gives a weight's mean and spread, if they are unusual
    finish: Callable = lambda folder: None  # makes the saved checkpoint as its publisher's is
    flags: tuple = ()  # for llama.cpp's converter
    needs_new_llama_cpp: bool = False  # conda-forge's build cannot open the file
    transformers_lacks_it: bool = False  # `finish` makes it of another family, and only llama.cpp judges it
    save: Callable | None = None  # writes the weights and the settings to a folder, in transformers' place
    # Returns a quantised copy of a folder, with the same values, if llama.cpp's converter takes no floats.
    for_llama_cpp: Callable | None = None
    llama_cpp_runs_it: bool = True  # If not, the family's own tests have it judge another size.
