name: forest
settings:
  n_estimators: 30
  max_leaf_nodes: 4096
