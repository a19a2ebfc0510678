name: default
wheel:
  requirement: aiconfigurator-core==0.12.0
  sha256: aadc4aad0a00bf8a61c477c62bef43de479849c3aa0b1c3078068e08309eccc4
amd_wheel: null # AITER's tuned kernel times, pinned in the same way
sample: true
contributed: false # the tables in data/contributed
# Patterns over <gpu>/<family>/<engine>/<version> in the public tables.
public: ["h100_sxm/*/vllm/*", "h100_sxm/comm/nccl/*"]
skip: []
# Your own files or folders. When given, they replace the sample and the public tables.
paths: []
# Your own op tables and measured runs, or folders of them, which join the others.
add: []
# Where rows and physics disagree, side with physics: leave out rows that beat the data sheet, and never
# predict that ten times the work is cheaper, even if a table measured so.
enforce_physics: false
# What your files lack.
gpu: null
engine: null
dtype: null
op: null
column: null
unit: null
