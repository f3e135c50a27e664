# What `autopar explain` says about a plan. It is built into the runtime's library, which exports
# ap_plan_explain(), but nothing in runtime/ calls it.
explain_sources = files(
  'charts.c',
  'collectives.c',
  'explain.c',
  'explanation.c',
  'fallbacks.c',
  'html.c',
  'memory.c',
  'phrases.c',
  'schedule.c',
  'text.c',
  'times.c',
)
