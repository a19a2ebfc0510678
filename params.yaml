# Hydra overrides for `dvc repro`, such as ["model=forest", "data=sample"]. The defaults are in conf/.
overrides: []
