"""Declares the plugin's commands and flags. Each imports its heavy dependencies only when it runs."""

import re
import signal
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from layerline.errors import LayerlineError
from layerline_cli.flags import flag, with_groups

if TYPE_CHECKING:
    from layerline_cli.plugin.resource import Resource

_DURATION = re.compile(r"(?:(\d{1,6})h)?(?:(\d{1,6})m)?(?:(\d{1,9})s?)?")

Timeout = Annotated[
    str, typer.Option(metavar="DURATION", help="Give up after so long, such as 90s or 10m. 0 waits for ever.")
]

rollout = typer.Typer(
    help="Follow or steer an InferenceCluster's rollout.", no_args_is_help=True, rich_markup_mode=None
)


@dataclass(frozen=True)
class Target:
    """The argument and flags that say which InferenceCluster a command is for."""

    name: Annotated[
        str | None, typer.Argument(help="An InferenceCluster. [default: the namespace's only one]")
    ] = None
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="As for kubectl.")] = None
    context: Annotated[str | None, typer.Option(help="As for kubectl.")] = None
    kubeconfig: Annotated[str | None, typer.Option(metavar="PATH", help="As for kubectl.")] = None

    def find(self) -> "Resource":
        from layerline_cli.plugin.kubectl import Kubectl
        from layerline_cli.plugin.resource import Resource

        # Unwinding ends the kubectl processes that forward ports, which would otherwise stay.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        return Resource.find(Kubectl(self.namespace, self.context, self.kubeconfig), self.name)


@with_groups
def status(
    target: Target,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it current until Ctrl-C.")] = False,
) -> None:
    """Show an InferenceCluster's layers, memory and load."""
    from layerline_cli.plugin.status import show_status

    show_status(target.find(), watch=watch)


@with_groups
def chat(
    target: Target,
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", help="Without it, chats line by line.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="For each completion.")] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 picks the likeliest token. [default: the file's, or 0.7]")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same output.")] = None,
    api_key: Annotated[str | None, flag("api-key", "Where one is needed.")] = None,
) -> None:
    """Talk to an InferenceCluster's model."""
    from layerline_cli.plugin.chat import ChatOptions, converse

    given = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    parameters = {name: value for name, value in given.items() if value is not None}
    converse(target.find(), prompt, ChatOptions((api_key or "").strip(), system, parameters))


@with_groups
def rebalance(target: Target, timeout: Timeout = "10m") -> None:
    """Split an InferenceCluster's layers anew, by measured speed."""
    from layerline_cli.plugin import rebalance as rebalancing

    seconds = _seconds(timeout)
    rebalancing.rebalance(target.find(), seconds)


@rollout.command("status")
@with_groups
def rollout_status(
    target: Target,
    watch: Annotated[bool, typer.Option("--watch/--no-watch", "-w", help="Wait until it ends.")] = True,
    timeout: Timeout = "0",
) -> None:
    """Follow the rollout, and fail if it is rolled back."""
    from layerline_cli.plugin import rollout as rollouts

    seconds = _seconds(timeout)
    if seconds and not watch:
        raise LayerlineError("InvalidRequest", "--no-watch does not wait, so it takes no --timeout")
    rollouts.follow(target.find(), watch=watch, seconds=seconds)


@rollout.command()
@with_groups
def pause(target: Target) -> None:
    """Let no edit go further than it has."""
    from layerline_cli.plugin import rollout as rollouts

    rollouts.set_paused(target.find(), True)


@rollout.command()
@with_groups
def resume(target: Target) -> None:
    """End a pause."""
    from layerline_cli.plugin import rollout as rollouts

    rollouts.set_paused(target.find(), False)


@rollout.command()
@with_groups
def promote(target: Target) -> None:
    """Let the rollout go on past its canary."""
    from layerline_cli.plugin import rollout as rollouts

    rollouts.promote(target.find())


@rollout.command()
@with_groups
def undo(target: Target) -> None:
    """Edit the spec back to what last served before it."""
    from layerline_cli.plugin import rollout as rollouts

    rollouts.undo(target.find())


def _seconds(duration: str) -> float | None:
    if not (duration and (parts := _DURATION.fullmatch(duration))):
        raise LayerlineError(
            "InvalidRequest", f"--timeout: {duration!r} is not a duration such as 90s or 10m"
        )
    hours, minutes, seconds = (int(part or 0) for part in parts.groups())
    return 3600 * hours + 60 * minutes + seconds or None
