name: default
sample: true
# Patterns over <gpu>/<family>/<engine>/<version> in the public tables.
public: ["h100_sxm/*/vllm/*", "h100_sxm/comm/nccl/*"]
# Your own files or folders. When given, they replace the sample and the public tables.
paths: []
# Where rows and physics disagree, side with physics: leave out rows that beat the data sheet, and never
# predict that ten times the work is cheaper, even if a table measured so.
enforce_physics: false
# What your files lack.
gpu: null
engine: null
dtype: null
op: null
