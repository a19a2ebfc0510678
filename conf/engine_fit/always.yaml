# The fitted costs are exported, whether they are better or not.
policy: always
