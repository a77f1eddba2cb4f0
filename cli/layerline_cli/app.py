"""Registers every command under its name."""

import typer

from layerline_cli.blank_values import NoBlanksCommand
from layerline_cli.commands import component_commands, model_commands
from layerline_cli.plugin import commands as plugin

app = typer.Typer(
    help="Serve a GGUF model that is too big for one machine on several unequal ones.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(cls=NoBlanksCommand)(model_commands.run)
app.command(cls=NoBlanksCommand)(model_commands.serve)
app.command(cls=NoBlanksCommand)(model_commands.perplexity)
app.command(cls=NoBlanksCommand)(model_commands.plan)
app.command(cls=NoBlanksCommand)(model_commands.tokenize)
app.command()(plugin.status)
app.command()(plugin.chat)
app.command()(plugin.rebalance)
app.add_typer(plugin.rollout, name="rollout")
app.command(cls=NoBlanksCommand)(component_commands.shard)
app.command(cls=NoBlanksCommand)(component_commands.coordinator)
app.command("source", hidden=True, cls=NoBlanksCommand)(component_commands.source_pod)
app.command(cls=NoBlanksCommand)(component_commands.operator)
app.command(cls=NoBlanksCommand)(component_commands.certificates)
