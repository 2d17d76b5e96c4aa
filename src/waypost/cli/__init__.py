"""The `waypost` command. Each command has a file, and imports torch only when it runs."""

import typer

from waypost.cli import demo

app = typer.Typer(
    help="Checkpointing and failure recovery for PyTorch training.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)


@app.callback()
def _always_name_the_command() -> None:
    pass


def main() -> None:
    app()
