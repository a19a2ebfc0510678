# No cost is fitted. The ranges still are.
policy: never
