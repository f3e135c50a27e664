# What `autopar explain` and the report say about a plan or a run. It is built into the runtime's
# library, which exports those functions, but nothing in runtime/ calls it.
explain_sources = files(
  'charts.c',
  'collectives.c',
  'expert_tokens.c',
  'explain.c',
  'explanation.c',
  'fallbacks.c',
  'html.c',
  'memory.c',
  'phrases.c',
  'report.c',
  'report_parts.c',
  'schedule.c',
  'text.c',
  'times.c',
)
