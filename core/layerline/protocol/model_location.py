"""Which bytes a model is, where they are, and how they are to be run."""

import hashlib
from typing import Literal

from layerline.record import Record

KvType = Literal["f32", "f16", "bf16", "q8_0", "q4_0"]
WireType = Literal["f32", "f16", "bf16", "q8_0"]
NumaPolicy = Literal["off", "interleave", "local"]
MAX_RANKS = 16
# Starts the URL of our own source under mutual TLS. No user's URI and no redirect can have this scheme.
SOURCE_SCHEME = "mtls://"
# How a conversion's ETag starts. Its digest follows, since its revision names only what it was made from.
CONVERSION_VALIDATOR = '"converted-'
_DRAFT_MARK = "+draft:"


class ModelOptions(Record):
    key_type: KvType = "f16"
    value_type: KvType = "f16"
    mmap: bool = False
    mlock: bool = False
    wire_type: WireType = "f32"
    numa: NumaPolicy = "off"
    # Pods of release 0.1.0 read their thread limits here and hash them into the revision, so these two are
    # set for such pods only. All others get the limits in `EngineOptions`, and from there on activation.
    prefill_threads: int | None = None
    decode_threads: int | None = None
    tensor_parallel: int = 1  # the ranks of each stage

    def for_draft(self) -> "ModelOptions":
        """A draft is held as its model is, but is too small to gain from lossy types or from a team."""
        plain = {"key_type": "f16", "value_type": "f16", "wire_type": "f32", "tensor_parallel": 1}
        return self.model_copy(update=plain)


class Part(Record):
    """One file of a model."""

    size: int
    header_size: int = 0  # 0 if not known
    validator: str = ""  # the ETag or Last-Modified that every answer must carry; none if the URL is for good


class SuppliedFiles(Record):
    """Files that replace the GGUF's own tokenizer or chat template, end to end at `url`."""

    url: str
    digest: str  # abbreviated
    sizes: tuple[tuple[str, int], ...]  # by kind


class ModelLocation(Record):
    """Immutable bytes, and a URL that serves ranges of them without the user's credentials."""

    name: str
    content: str  # names all the bytes, those of supplied files and of the draft too
    url: str  # of the first part; the others differ from it in their number
    size: int  # of all parts
    parts: tuple[Part, ...] = ()  # none stands for one of which only the size is known
    supplied: SuppliedFiles | None = None
    options: ModelOptions = ModelOptions()
    draft: "ModelLocation | None" = None  # a small model that guesses this one's tokens

    @property
    def weights(self) -> str:
        """Names the GGUF's bytes alone, which a new chat template or draft leaves as they are."""
        own = self.content.removesuffix(_DRAFT_MARK + self.draft.content) if self.draft else self.content
        return own.removesuffix(f"~{self.supplied.digest}") if self.supplied else own

    @property
    def revision(self) -> str:
        """Names what is served. A change of options is thus rolled out like a change of weights."""
        chosen = self.options.model_dump_json(exclude_defaults=True)
        if chosen == "{}":
            return self.content
        return f"{self.content}+{hashlib.sha256(chosen.encode()).hexdigest()[:8]}"

    def with_draft(self, draft: "ModelLocation") -> "ModelLocation":
        return self.model_copy(update={"content": self.content + _DRAFT_MARK + draft.content, "draft": draft})


def split_content(content: str) -> tuple[str, str]:
    """The model's own, and its draft's."""
    own, _, draft = content.partition(_DRAFT_MARK)
    return own, draft
