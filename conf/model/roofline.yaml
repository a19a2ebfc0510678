name: roofline
settings: {}
