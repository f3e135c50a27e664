# The model of time, which explain, the passes and the search share. It is built into the runtime's
# library, since it plays plans, but nothing in runtime/ calls it.
timing_sources = files('cluster.c', 'costs.c', 'prediction.c', 'presets.c', 'pricing.c')
