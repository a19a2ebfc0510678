"""Where joblib sends the fits: this machine's cores, or a Dask cluster."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from joblib import parallel_config

from opcost.errors import InputError
from opcost.pipeline.config import Parallelism

_CONNECT_TIMEOUT_S = 10
_WORKER_TIMEOUT_S = 60


@contextmanager
def joblib_backend(parallel: Parallelism) -> Iterator[None]:
    if parallel.backend == "local":
        with parallel_config("loky", inner_max_num_threads=1):
            yield
        return
    from distributed import Client

    try:
        client = Client(parallel.address or "", timeout=_CONNECT_TIMEOUT_S)
    except (OSError, ValueError) as error:
        raise InputError(
            f"no Dask scheduler answers at {parallel.address}. Start one, or set parallel.address."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_S)
        except TimeoutError as error:
            raise InputError(f"the Dask scheduler at {parallel.address} has no worker. Start `dask worker`.") from error
        with parallel_config("dask"):
            yield
