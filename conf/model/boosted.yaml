name: boosted
# Sizes are for a table of 60,000 rows or more; smaller tables get fewer and smaller trees.
settings:
  n_estimators: 600
  num_leaves: 64 # at most 64
  learning_rate: 0.25
  feature_fraction: 0.45 # at each split
  robust_scale: 0.05 # log error above which a row's pull stops growing
