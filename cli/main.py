"""The entry point. A command's module is imported only when it is used."""

import importlib
import io
import sys
from importlib.util import find_spec
from typing import Any

import click

from precast.runtime.errors import PrecastError
from precast.runtime.host.tvm_runtime import import_lean_runtime

COMMANDS = ("run", "serve", "batch", "compile", "export", "pack", "check", "inspect", "bench", "compare", "cache")
INTERRUPTED = 130
SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for name in COMMANDS if find_spec(f"precast.cli.{name}")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"precast.cli.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except PrecastError as error:
            raise click.ClickException(printable(str(error))) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            place = f": {error.filename}" if error.filename else ""
            raise click.ClickException(printable(f"{error.strerror or error}{place}")) from None
        except KeyboardInterrupt:
            click.echo(err=True)
            ctx.exit(INTERRUPTED)


def printable(text: str) -> str:
    """Spell out control characters, which a file's contents could otherwise send to the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


@click.group("precast", cls=Commands, context_settings=SETTINGS)
@click.version_option(package_name="precast", message="precast %(version)s")
@click.pass_context
def main(context: click.Context) -> None:
    """Compile language models ahead of time, and run them with the same answer in any batch."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that is not UTF-8 gets a question mark rather than a traceback.
        sys.stdout.reconfigure(errors="replace")
    if context.invoked_subcommand not in ("compile", "export"):
        import_lean_runtime()
