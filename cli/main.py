"""The entry point. A command's module is imported only when it is used."""

import importlib
import io
import sys
from typing import Any, cast

import click

from precast.cli.habits import explain_flag, suggest_command
from precast.runtime.errors import PrecastError
from precast.runtime.host.tvm_runtime import import_lean_runtime

COMMANDS = (
    *("run", "serve", "batch", "pull", "list", "rm"),
    *("compile", "export", "pack", "check", "inspect", "bench", "compare", "cache"),
)
_SHORT_FOR_CACHE = {"list": "list", "rm": "remove"}
INTERRUPTED = 130
SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        if cmd_name in _SHORT_FOR_CACHE:
            return cast(click.Group, self.get_command(ctx, "cache")).commands[_SHORT_FOR_CACHE[cmd_name]]
        command: click.Command = importlib.import_module(f"precast.cli.{cmd_name}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}.{suggest_command(args[0], COMMANDS)}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        words = list(ctx.args)
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            message = explain_flag(error, words)
            raise (click.UsageError(message, error.ctx) if message else error) from None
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
