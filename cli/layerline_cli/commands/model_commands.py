"""The commands that take a model. Each imports its heavy dependencies only when it runs."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from layerline.errors import LayerlineError
from layerline_cli.extras import require_extra
from layerline_cli.flags import (
    LOOPBACK,
    ApiFlags,
    ApiKeys,
    BatchSize,
    ClusterFlags,
    Host,
    LimitFlags,
    ModelOptionFlags,
    ShardFlags,
    SourceFlags,
    StateKeyFile,
    VocabularyFlags,
    port_flag,
    with_groups,
)
from layerline_cli.importing import importing

if TYPE_CHECKING:
    from layerline_cli.local.cluster import LocalTask
    from layerline_cli.local.config import LocalConfig

_MODEL_HELP = "A GGUF file, or an hf://, https://, s3:// or oci:// URI."
Model = Annotated[str | None, typer.Argument(help=_MODEL_HELP, envvar="LAYERLINE_MODEL", show_default=False)]


@with_groups
def run(
    model: Model = None,
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", help="Without it, chats line by line.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option("--max-tokens", "-n", min=1, help="For each completion.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    temperature: Annotated[
        float | None,
        typer.Option(min=0, max=100, help="0 picks the likeliest token. [default: the file's, or 0.7]"),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same output.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    think: Annotated[
        bool | None, typer.Option("--think/--no-think", help="For a model that can reason first.")
    ] = None,
    load_state: Annotated[Path | None, typer.Option(help="Go on from a saved conversation.")] = None,
    save_state: Annotated[Path | None, typer.Option(help="Save the conversation after each turn.")] = None,
    dump_logits: Annotated[Path | None, typer.Option(help="Write each new token's logits, as .npy.")] = None,
    dump_logprobs: Annotated[Path | None, typer.Option(help="Write its log probabilities, as JSON.")] = None,
    logprobs_top_k: Annotated[
        int | None, typer.Option(min=0, max=1000, help="How many alternatives those list. [default: 20]")
    ] = None,
    *,
    cluster: ClusterFlags,
) -> None:
    """Answer on standard output."""
    from layerline_cli.commands.run_script import RunScript

    script = RunScript(prompt, raw, system, think, load_state, save_state, dump_logits, dump_logprobs)
    script.check(top_k_given=logprobs_top_k is not None)

    def make_task() -> "LocalTask":
        from layerline_cli.commands.run_conversation import converse
        from layerline_coordinator.interface.request import MAX_ALTERNATIVES, GenerationOptions

        top_k = MAX_ALTERNATIVES if logprobs_top_k is None else logprobs_top_k
        options = GenerationOptions(
            max_tokens=max_tokens,
            temperature=temperature,
            fallback_temperature=0.7,
            seed=seed,
            alternatives=top_k if dump_logprobs else None,
            logits=bool(dump_logits),
        )
        return partial(converse, script=script, options=options)

    _run(_local_config(model, cluster), cluster, make_task)


@with_groups
def serve(
    model: Model = None,
    host: Host = LOOPBACK,
    port: Annotated[int, port_flag("port", "For the HTTP API.")] = 8080,
    api_keys: ApiKeys = None,
    state_key_file: StateKeyFile = None,
    *,
    cluster: ClusterFlags,
    api: ApiFlags,
) -> None:
    """Serve the HTTP API without Kubernetes."""

    def make_task() -> "LocalTask":
        from layerline_cli.local.cluster import serve_http
        from layerline_coordinator.api.keys import Keys
        from layerline_coordinator.server.http_server import bind

        keys = Keys(api_keys, state_key_file)
        keys.read()
        return partial(serve_http, listener=bind(host, port), keys=keys)

    _run(replace(_local_config(model, cluster), api=api.chosen(cluster.limits)), cluster, make_task)


@with_groups
def perplexity(
    model: Annotated[str, typer.Argument(help=_MODEL_HELP)],
    file: Annotated[Path, typer.Argument(help="UTF-8 text.")],
    window: Annotated[int, typer.Option(min=4, help="Tokens in a chunk. Its second half is scored.")] = 512,
    chunks: Annotated[int | None, typer.Option(min=1, help="Stop after so many.")] = None,
    *,
    cluster: ClusterFlags,
) -> None:
    """Measure how well the model predicts a text, as llama-perplexity does."""
    from layerline_cli.local.config import read_text

    text = read_text(file, mebibytes=16)

    def make_task() -> "LocalTask":
        from layerline_cli.commands.perplexity import report_perplexity

        return partial(report_perplexity, text=text, window=window, max_chunks=chunks)

    _run(_local_config(model, cluster), cluster, make_task)


@with_groups
def plan(
    model: Model = None,
    shard: Annotated[
        list[str] | None,
        typer.Option(
            help="One shard, such as 8Gi, 64Gi,cores=16,bandwidth=80G,disk=1Ti or 128Gi,gpu=24Gi. Repeat it."
        ),
    ] = None,
    file: Annotated[Path | None, typer.Option("--file", "-f", help="A manifest or a cluster.toml.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    batch_size: BatchSize = None,
    *,
    limits: LimitFlags,
    source: SourceFlags,
    model_options: ModelOptionFlags,
) -> None:
    """Say whether a model fits, how it would be split, and how fast it would be."""
    from layerline_cli.commands.dry_run import show_plans
    from layerline_cli.local.config import limits_from

    show_plans(
        model,
        shard or [],
        file,
        limits_from(limits),
        source,
        model_options,
        batch_size=batch_size,
        as_json=as_json,
    )


@with_groups
def tokenize(
    model: Annotated[str, typer.Argument(help=_MODEL_HELP, envvar="LAYERLINE_MODEL")],
    no_special: Annotated[
        bool, typer.Option("--no-special", help="Neither add nor parse special tokens.")
    ] = False,
    *,
    source: VocabularyFlags,
) -> None:
    """Print the token ids of standard input as a JSON array."""
    from layerline_cli.local.model_source import read_model_headers
    from layerline_coordinator.tokenizer.tokenizer import Tokenizer

    headers = read_model_headers(model, source.options(), vocabulary=True)
    tokenizer = Tokenizer(headers.header.metadata, headers.supplied)
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise LayerlineError(
            "InvalidRequest", f"standard input is not UTF-8 (at byte {error.start})"
        ) from None
    print(json.dumps(tokenizer.encode(text, add_special=not no_special, parse_special=not no_special)))


def _run(config: "LocalConfig", flags: ClusterFlags, make_task: Callable[[], "LocalTask"]) -> None:
    """Starts the local shards, and runs the task that `make_task` returns on them."""
    from layerline_cli.local.shard_processes import ShardProcesses

    # The children come first, so that they import torch while this process imports its own.
    with ShardProcesses(config.num_children, flags.shards.threads, config.devices) as children:
        with importing():
            from layerline_cli.local.cluster import run_locally

            task = make_task()
        run_locally(config, children, flags.source.options(), flags.model_options.over(), task)


def _local_config(model: str | None, flags: ClusterFlags) -> "LocalConfig":
    from layerline_cli.local.config import limits_from, read_config

    shards, ranks = flags.shards, flags.model_options.tensor_parallel or 1
    devices = _devices(shards)
    count = shards.count or (None if shards.distributed else max(len(devices), ranks))
    config = read_config(model, shards.distributed, count, shards.spares)
    limits = limits_from(flags.limits, shards.threads)
    engine_options = flags.engine.chosen().model_copy(update=flags.model_options.thread_limits)
    return replace(config, devices=devices, limits=limits, engine_options=engine_options)


def _devices(shards: ShardFlags) -> Sequence[str]:
    if not (shards.gpu or shards.devices):
        return ["cpu"]
    if shards.distributed:
        raise LayerlineError(
            "InvalidSpec", "with --distributed, give --gpu and --device to the shards themselves"
        )
    require_extra("shard", "torch")
    with importing():
        from layerline_shard.device.selection import chosen_devices

    return chosen_devices(shards.gpu, shards.devices or ())
