"""`opcost web`."""

import gc
from typing import Annotated

import typer

from opcost.cli import options as o
from opcost.errors import InputError

_USUAL_OBJECTS_BETWEEN_COLLECTIONS = 700


def web(
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1. 0 takes a free one.")] = 8642,
    predictor: o.PredictorFolder = None,
) -> None:
    """Serve a page for estimates, simulations and plans, and its JSON API, on this machine."""
    try:
        from opcost.web.server import serve
    except ModuleNotFoundError as error:
        raise InputError(f"this command needs {error.name}. Install opcost with its `web` extra.") from error
    gc.set_threshold(_USUAL_OBJECTS_BETWEEN_COLLECTIONS)  # unlike a command, a server lives long enough to need them
    serve(port, predictor)
