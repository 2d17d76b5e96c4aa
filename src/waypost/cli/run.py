"""`waypost run`."""

import typer

# torchrun's own parser reads the arguments, `--help` among them.
CONTEXT_SETTINGS = {
    "allow_extra_args": True,
    "allow_interspersed_args": False,
    "ignore_unknown_options": True,
    "help_option_names": [],
}


def run(context: typer.Context) -> None:
    """Launch a script through torchrun, and restart it when it fails, with its imports done."""
    from waypost.doctor.joining import examine_node
    from waypost.launch.launcher import launch

    raise typer.Exit(launch(context.args, examine_node))
