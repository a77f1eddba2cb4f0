"""Says which bytes a model consists of, where they are, and with which options they are run."""

import hashlib
from typing import Literal

from pydantic import Field

from layerline.record import Record

KvType = Literal["f32", "f16", "bf16", "q8_0", "q4_0"]
WireType = Literal["f32", "f16", "bf16", "q8_0"]
NumaPolicy = Literal["off", "interleave", "local"]
MAX_RANKS = 16
# This starts the URL of our own source under mutual TLS. No user's URI and no redirect can have this scheme.
SOURCE_SCHEME = "mtls://"
# A conversion's ETag is this and then its digest, because its revision names only what it was made from.
CONVERSION_VALIDATOR = '"converted-'
_DRAFT_MARK = "+draft:"


class ModelOptions(Record):
    """The options that change how shards hold or compute a model. They are hashed into its revision."""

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
    tensor_parallel: int = 1  # the number of ranks in each stage

    def for_draft(self) -> "ModelOptions":
        """Returns the options for the draft model, which is too small to gain from lossy types or TP."""
        plain = {"key_type": "f16", "value_type": "f16", "wire_type": "f32", "tensor_parallel": 1}
        return self.model_copy(update=plain)


class LocalPart(Record):
    """Where a file is on the machine of local mode's shards. `stamp` is how it stood when it was hashed."""

    path: str
    stamp: str


class Part(Record):
    """One file of a model, which may be split into several."""

    size: int
    header_size: int = 0  # 0 if not known
    validator: str = ""  # the ETag or Last-Modified of every response; empty if the URL is immutable
    # If this is set, shards read n-gram tables from that file itself.
    local: LocalPart | None = Field(default=None, exclude_if=lambda local: local is None)


class SuppliedFiles(Record):
    """The files that replace the GGUF's own tokenizer or chat template. `url` serves them end to end."""

    url: str
    digest: str  # abbreviated
    sizes: tuple[tuple[str, int], ...]  # each file's kind and size in bytes


class ModelLocation(Record):
    """A model's immutable bytes, and a URL that serves ranges of them without the user's credentials."""

    name: str
    content: str  # names all the bytes, including those of supplied files and of the draft model
    url: str  # of the first part; the others differ from it in their number
    size: int  # of all parts
    parts: tuple[Part, ...] = ()  # if empty, there is one part, of which only the size is known
    relay_url: str = ""  # where the source serves the same with its token, for when `url` answers 429
    supplied: SuppliedFiles | None = None
    options: ModelOptions = ModelOptions()
    draft: "ModelLocation | None" = None  # a small model that proposes draft tokens

    @property
    def weights(self) -> str:
        """The name of the GGUF's bytes alone, which a new chat template or draft model does not change."""
        own = self.content.removesuffix(_DRAFT_MARK + self.draft.content) if self.draft else self.content
        return own.removesuffix(f"~{self.supplied.digest}") if self.supplied else own

    @property
    def revision(self) -> str:
        """The name of the bytes and the options together, so that a change of either is rolled out."""
        chosen = self.options.model_dump_json(exclude_defaults=True)
        if chosen == "{}":
            return self.content
        return f"{self.content}+{hashlib.sha256(chosen.encode()).hexdigest()[:8]}"

    @property
    def is_local(self) -> bool:
        return bool(self.parts) and all(part.local for part in self.parts)

    def with_draft(self, draft: "ModelLocation") -> "ModelLocation":
        """Returns the model with a draft model, whose content becomes part of this one's."""
        return self.model_copy(update={"content": join_content(self.content, draft.content), "draft": draft})


def join_content(own: str, draft: str) -> str:
    """Returns the `content` of a model that has a draft model."""
    return own + _DRAFT_MARK + draft


def split_content(content: str) -> tuple[str, str]:
    """Splits a location's `content` into the model's own and its draft model's, which may be empty."""
    own, _, draft = content.partition(_DRAFT_MARK)
    return own, draft
