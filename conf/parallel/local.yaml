backend: local
jobs: -1 # -1: every core
address: null
