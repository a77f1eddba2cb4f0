"""Flags that can also be set as variables, and the groups of them that several commands take."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from pydantic.alias_generators import to_camel, to_snake

from layerline.errors import LayerlineError
from layerline.protocol.api_settings import (
    HOST_PATTERN,
    MAX_PAYLOAD_BYTES,
    MAX_TOKENIZER_WORKERS,
    ORIGIN_PATTERN,
    ApiSettings,
    broken_ordering,
)
from layerline.protocol.directive import EngineOptions
from layerline.protocol.model_location import MAX_RANKS, KvType, ModelOptions, NumaPolicy, WireType
from layerline.protocol.plan import MAX_DRAFT_TOKENS, MAX_SHARDS
from layerline.sources.options import SourceOptions

LOOPBACK = "127.0.0.1"


def flag(name: str, help: str, *, negatable: bool = False, **checks: Any) -> Any:
    """Declares an option that the variable `LAYERLINE_NAME` sets too."""
    return typer.Option(
        f"--{name}/--no-{name}" if negatable else f"--{name}",
        help=help,
        envvar=f"LAYERLINE_{name.upper().replace('-', '_')}",
        **checks,
    )


def port_flag(name: str, help: str) -> Any:
    return flag(name, help, min=0, max=65535)


Host = Annotated[str, flag("host", "The address to listen on.")]
Gpu = Annotated[bool, flag("gpu", "Use every GPU.")]
Devices = Annotated[list[str] | None, flag("device", "Use this one too, such as cuda:1 or cpu. Repeatable.")]
BatchSize = Annotated[int | None, flag("max-batch-size", "Completions that are worked on at once.", min=1)]
ApiKeys = Annotated[
    Path | None, flag("api-keys", "A file, or a folder of them, with a key on each line. Clients need one.")
]
StateKeyFile = Annotated[
    Path | None, flag("state-key-file", "Holds the key that turns on the routes for saved conversations.")
]


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each field of a parameter that is a dataclass as a flag of its own. Groups may nest."""

    def leaves(taker: Callable[..., object]) -> Iterator[inspect.Parameter]:
        for parameter in inspect.signature(taker).parameters.values():
            if _is_group(parameter):
                yield from leaves(parameter.annotation)
            else:
                yield parameter.replace(kind=parameter.KEYWORD_ONLY)

    def called(taker: Callable[..., object], values: dict[str, Any]) -> object:
        wanted = inspect.signature(taker).parameters.items()
        return taker(
            **{name: called(p.annotation, values) if _is_group(p) else values[name] for name, p in wanted}
        )

    @functools.wraps(command)
    def gathered(**values: Any) -> None:
        called(command, values)

    flat = list(leaves(command))
    gathered.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return gathered


def _is_group(parameter: inspect.Parameter) -> bool:
    return is_dataclass(parameter.annotation)


@dataclass(frozen=True)
class ShardFlags:
    """The flags that say which shards run the model."""

    count: Annotated[
        int | None,
        flag(
            "shards",
            "How many local shards share the model. [default: one stage, or one for each device]",
            min=1,
            max=MAX_SHARDS,
        ),
    ] = None
    spares: Annotated[
        int | None, flag("spares", "How many more stand by to replace one.", min=0, max=MAX_SHARDS)
    ] = None
    threads: Annotated[
        int | None, flag("threads", "For each shard. [default: its share of the cores]", min=1, max=1024)
    ] = None
    distributed: Annotated[
        Path | None, flag("distributed", "A cluster.toml that lists shards started by hand.")
    ] = None
    gpu: Gpu = False
    devices: Devices = None


@dataclass(frozen=True)
class LimitFlags:
    """The flags that set the planner's limits and its objective."""

    context: Annotated[
        int | None, flag("max-total-tokens", "For a prompt and its completion together.", min=2)
    ] = None
    cache_tokens: Annotated[
        int | None, flag("cache-tokens", "The KV pool that all requests share.", min=2)
    ] = None
    step_tokens: Annotated[
        int | None, flag("max-step-tokens", "The most tokens in one step.", min=16, max=4096)
    ] = None
    objective: Annotated[
        Literal["throughput", "latency"] | None,
        flag("objective", "What the split aims at. [default: throughput]"),
    ] = None


@dataclass(frozen=True)
class VocabularyFlags:
    """The flags that say where a model and its tokenizer are."""

    digest: Annotated[str | None, flag("digest", "The sha256:HEX that the GGUF must have.")] = None
    endpoint: Annotated[str | None, flag("endpoint", "A hub's or registry's mirror, or an S3 server.")] = None
    region: Annotated[str | None, flag("region", "The S3 bucket's.")] = None
    credentials: Annotated[Path | None, flag("credentials", "A folder with a file for each key.")] = None
    tokenizer: Annotated[str | None, flag("tokenizer", "A tokenizer.json, by path or URI.")] = None
    tokenizer_config: Annotated[str | None, flag("tokenizer-config", "A tokenizer_config.json.")] = None

    def options(self) -> SourceOptions:
        files = {"tokenizer": self.tokenizer, "tokenizer_config": self.tokenizer_config}
        return SourceOptions(
            digest=self.digest,
            endpoint=self.endpoint,
            region=self.region,
            credentials=self.credentials,
            supplied={kind: uri for kind, uri in files.items() if uri is not None},
        )


@dataclass(frozen=True)
class SourceFlags(VocabularyFlags):
    """The flags that say where a model, its tokenizer, its chat template and its draft model are."""

    chat_template: Annotated[str | None, flag("chat-template", "A Jinja file, by path or URI.")] = None
    chat_template_text: Annotated[str | None, flag("chat-template-text", "The template itself.")] = None
    draft_model: Annotated[str | None, flag("draft-model", "A small model that proposes tokens.")] = None
    draft_digest: Annotated[str | None, flag("draft-digest", "The sha256:HEX that it must have.")] = None

    def options(self) -> SourceOptions:
        options = super().options()
        file = {} if self.chat_template is None else {"chat_template": self.chat_template}
        return replace(
            options,
            supplied={**options.supplied, **file},
            template_text=self.chat_template_text,
            draft=self.draft_model,
            draft_digest=self.draft_digest,
        )


@dataclass(frozen=True)
class ModelOptionFlags:
    """The flags that say how shards hold and run the model."""

    key_type: Annotated[KvType | None, flag("key-type", "How the KV pool stores keys. [default: f16]")] = None
    value_type: Annotated[KvType | None, flag("value-type", "And values. [default: f16]")] = None
    mmap: Annotated[bool | None, flag("mmap", "Hold weights in mapped files.", negatable=True)] = None
    mlock: Annotated[bool | None, flag("mlock", "Lock weights in memory.", negatable=True)] = None
    wire_type: Annotated[
        WireType | None, flag("wire-type", "For activations between shards. [default: f32]")
    ] = None
    numa: Annotated[NumaPolicy | None, flag("numa", "Where memory and threads go. [default: off]")] = None
    prefill_threads: Annotated[
        int | None, flag("prefill-threads", "The most for a step with a prompt.", min=1, max=1024)
    ] = None
    decode_threads: Annotated[
        int | None, flag("decode-threads", "The most for other steps.", min=1, max=1024)
    ] = None
    tensor_parallel: Annotated[
        int | None,
        flag("tensor-parallel", "How many shards work as one stage. [default: 1]", min=1, max=MAX_RANKS),
    ] = None

    @property
    def thread_limits(self) -> dict[str, int | None]:
        """The two flags that are no part of the revision, and so go to `EngineOptions`."""
        return {"prefill_threads": self.prefill_threads, "decode_threads": self.decode_threads}

    def over(self, base: ModelOptions | None = None) -> ModelOptions:
        """Returns `base`, or the defaults, with the flags that were given in place of their values."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        given = {name: value for name, value in given.items() if name not in self.thread_limits}
        options = (base or ModelOptions()).model_copy(update=given)
        if options.mmap and options.mlock:
            raise LayerlineError(
                "InvalidSpec", "mmap lets the kernel page weights out and mlock forbids it; choose one"
            )
        return options


@dataclass(frozen=True)
class EngineFlags:
    """The flags for prefix caching and speculative decoding."""

    prefixes: Annotated[
        bool, flag("prefix-cache", "Reuse the KV of prompts that begin alike.", negatable=True)
    ] = True
    lookup: Annotated[
        bool, flag("lookup", "Propose draft tokens from the request's own text.", negatable=True)
    ] = True
    guesses: Annotated[
        int,
        flag(
            "max-guesses",
            "Draft tokens for a request in one step; 0 turns speculation off.",
            min=0,
            max=MAX_DRAFT_TOKENS,
        ),
    ] = EngineOptions().guesses

    def chosen(self) -> EngineOptions:
        return EngineOptions(**asdict(self))


@dataclass(frozen=True)
class ClusterFlags:
    """The flags of every command that runs a model."""

    shards: ShardFlags
    limits: LimitFlags
    source: SourceFlags
    model_options: ModelOptionFlags
    engine: EngineFlags


@dataclass(frozen=True)
class ApiFlags:
    """The flags that set the HTTP API's limits and who may call it."""

    input_tokens: Annotated[int | None, flag("max-input-tokens", "For a prompt.", min=1)] = None
    batch_size: BatchSize = None
    batch_tokens: Annotated[
        int | None, flag("max-batch-tokens", "Their prompts and max_tokens together.", min=16)
    ] = None
    concurrent_requests: Annotated[
        int | None, flag("max-concurrent-requests", "Completions that run or wait. [default: 1024]", min=1)
    ] = None
    prompts_per_request: Annotated[
        int | None, flag("max-prompts-per-request", "Prompts times n. [default: 128]", min=1, max=1024)
    ] = None
    payload_bytes: Annotated[
        int | None,
        flag("max-payload-bytes", "For a body. [default: 4194304]", min=1024, max=MAX_PAYLOAD_BYTES),
    ] = None
    tokenizer_workers: Annotated[
        int | None,
        flag("tokenizer-workers", "For long prompts. [default: 1]", min=1, max=MAX_TOKENIZER_WORKERS),
    ] = None
    cors_origins: Annotated[
        list[str] | None, flag("cors-origin", "A site whose pages may call the API, or *. Repeatable.")
    ] = None
    structured_output: Annotated[
        bool, flag("structured-output", "Accept schemas, grammars and forced tool calls.", negatable=True)
    ] = True
    allowed_hosts: Annotated[
        list[str] | None,
        flag("allowed-host", "A name under which a reverse proxy offers a keyless API. Repeatable."),
    ] = None

    def chosen(self, limits: LimitFlags) -> ApiSettings:
        """Returns the settings, or raises `InvalidSpec` if they contradict each other or `limits`."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        for origin in self.cors_origins or ():
            if not re.fullmatch(ORIGIN_PATTERN, origin):
                raise LayerlineError(
                    "InvalidSpec",
                    f"--cors-origin {origin!r} is not like https://example.com, in lower case with no path",
                )
        for host in self.allowed_hosts or ():
            if not re.fullmatch(HOST_PATTERN, host):
                raise LayerlineError(
                    "InvalidSpec",
                    f"--allowed-host {host!r} is not like llm.example.com or *.example.com, "
                    "in lower case with no scheme or port",
                )
        numbers = given | {"total_tokens": limits.context, "step_tokens": limits.step_tokens}
        if broken := broken_ordering({to_camel(f"max_{name}"): value for name, value in numbers.items()}):
            names = (f"--{to_snake(name).replace('_', '-')}" for name in (broken.lesser, broken.greater))
            raise LayerlineError("InvalidSpec", broken.complaint(*names))
        for name in ("input_tokens", "batch_tokens"):
            if limits.cache_tokens and limits.cache_tokens < given.get(name, 0):
                raise LayerlineError(
                    "InvalidSpec", f"--max-{name.replace('_', '-')} must be at most --cache-tokens"
                )
        return ApiSettings(**given)
