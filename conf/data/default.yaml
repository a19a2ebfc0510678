name: default
sample: true
# Patterns over <gpu>/<family>/<engine>/<version> in the public tables.
public: ["h100_sxm/*/vllm/*", "h100_sxm/comm/nccl/*"]
# Your own files or folders. When given, they replace the sample and the public tables.
paths: []
# Leave out rows that beat the data sheet, instead of only reporting them.
drop_impossible: false
# What your files lack.
gpu: null
engine: null
dtype: null
op: null
