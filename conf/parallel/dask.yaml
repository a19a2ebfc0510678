# Start `dask scheduler` and some `dask worker`s, with opcost installed on each.
backend: dask
jobs: -1
address: tcp://127.0.0.1:8786
