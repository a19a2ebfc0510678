name: default
# sizes: the op's own numbers. work: FLOPs, bytes and their ratio. op: what its `features` method declares.
# base: the fitted physical base's time and shares.
groups: [sizes, work, op, base]
without: [] # single features to leave out, such as [wave_fill]
