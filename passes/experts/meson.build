experts_sources = files('gathers.c', 'overlap.c', 'rounds.c', 'route.c', 'sorting.c')
