"""The commands' help, as plain text that is wrapped only between words."""

import shutil
from collections import defaultdict
from typing import Any

from typer.core import TyperCommand, TyperGroup

from npystream.cli._terminal import wrapped

_HELP_COLUMN = 24
_WIDEST = 100


class Command(TyperCommand):
    """Typer's own help shows Python's types, and cuts long words short."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        usage = "".join(f" {p.metavar}" for p in self.params if p.param_type_name == "argument")
        formatter.write(_page(self, ctx, usage, {}))


class Group(TyperGroup):
    """The list of commands, in the form of :class:`Command`'s help."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        commands = {name: command.help or "" for name, command in self.commands.items()}
        formatter.write(_page(self, ctx, " COMMAND", commands))


def _page(command: Any, context: Any, usage: str, commands: dict[str, str]) -> str:
    width = min(shutil.get_terminal_size().columns, _WIDEST)
    sections: dict[str, dict[str, str]] = defaultdict(dict, Commands=commands)
    for parameter in command.get_params(context):
        if parameter.param_type_name == "argument":
            sections["Arguments"][parameter.metavar.strip("[].")] = parameter.help
        else:
            value = "" if parameter.is_flag else f" {parameter.metavar}"
            title = getattr(parameter, "rich_help_panel", None) or "Options"
            sections[title][parameter.opts[0] + value] = parameter.help
    lines = [f"Usage: {context.command_path} [OPTIONS]{usage}", "", wrapped(command.help, width)]
    for title, entries in sections.items():
        lines += ["", f"{title}:"] * bool(entries)
        for term, text in entries.items():
            lead = f"  {term}  ".ljust(_HELP_COLUMN)
            if len(lead) > _HELP_COLUMN:
                lines.append(lead.rstrip())
                lead = " " * _HELP_COLUMN
            lines.append(wrapped(lead + text, width, _HELP_COLUMN))
    return "\n".join(lines) + "\n"
