pipeline_sources = files(
  'balance.c', 'overlap.c', 'schedule.c', 'select_rank.c', 'stages.c', 'weight_gradients.c',
)
