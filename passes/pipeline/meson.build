pipeline_sources = files(
  'balance.c', 'buckets.c', 'estimate.c', 'overlap.c', 'pieces.c', 'prefetch.c', 'schedule.c',
  'select_rank.c', 'stages.c', 'weight_gradients.c',
)
