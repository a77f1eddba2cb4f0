"""Tells by their names which files are quantisations of one model, and how large each is in all its parts."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from layerline.sources.concurrency import map_concurrently
from layerline.sources.split_gguf import models_among, whole_name

# Publishers put the type after the model's name, some with a prefix for their own recipe.
_LABEL = re.compile(r"(^|[-_.])(UD-|i1-)?([IT]?Q\d|BF16|FP?(8|16|32)|(MX|NV)FP4)", re.IGNORECASE)
MAX_LISTINGS = 64  # the most folders or tags that are looked into

# Given a folder's path with its final slash, this returns its files' sizes and its folders, by name.
ListFolder = Callable[[str], tuple[Mapping[str, int], list[str]]]


@dataclass(frozen=True)
class Quantization:
    """A model's URI, and the size of its files together."""

    uri: str
    size: int


def stem(name: str) -> str:
    """Returns what comes before the quantisation in the name of a file, a folder or a tag."""
    bare = whole_name(name.rpartition("/")[2]).removesuffix(".gguf")
    return (bare[: label.start()] if (label := _LABEL.search(bare)) else bare).lower()


def named_like(own: str, sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns the whole size of each model in a listing whose name differs from `own` only by its type."""
    totals: Counter[str] = Counter()
    for name, size in sizes.items():
        # A model may be there both whole and in parts, which must not be added up.
        totals[_set_of(name)] += size
    return {name: totals[_set_of(name)] for name in models_among(sizes) if stem(name) == stem(own)}


def in_nearby_folders(folder: str, own: str, list_folder: ListFolder) -> dict[str, int]:
    """Like `named_like`, by path, for a file in `folder`, where each quantisation may have its own folder."""
    parent, slash, name = folder.removesuffix("/").rpartition("/")
    root = parent + slash if _LABEL.search(name) else folder
    files, folders = list_folder(root)
    stems = {"", stem(own), stem(name)}
    inner = [f"{root}{one}/" for one in folders if _LABEL.search(one) and stem(one) in stems][:MAX_LISTINGS]
    paths = {root + file: size for file, size in files.items()}
    for place, (sizes, _) in zip(inner, map_concurrently(list_folder, inner), strict=True):
        paths |= {place + file: size for file, size in sizes.items()}
    return named_like(own, paths)


def _set_of(name: str) -> str:
    """Returns a key that the parts of one model have in common."""
    return re.sub(r"-\d{5}(-of-\d{5}\.gguf)\Z", r"\1", name)
