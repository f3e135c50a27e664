#include "tools/autopar/progress.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/checked.h"
#include "runtime/host/machine.h"

enum { LINES_IN_A_LOG = 10 };
static const double redraw_seconds = 0.1, longest_silence_seconds = 60;

progress progress_start(FILE *log, int64_t before, int64_t last) {
  const char *terminal = getenv("TERM");
  double now = ap_seconds_now();
  return (progress){.log = log,
                    .before = before,
                    .last = last,
                    .on_terminal =
                        isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0),
                    .start = now,
                    .last_shown = now};
}

void progress_clear(progress *p) {
  if (p->line_is_open)
    fputs("\r\033[K", stderr);
  p->line_is_open = false;
}

void progress_begin_step(progress *p) { p->step_start = ap_seconds_now(); }

void progress_show(progress *p, int64_t step, double loss, bool skipped) {
  double now = ap_seconds_now(), seconds = now - p->step_start, silence = now - p->last_shown;
  bool stays = skipped || step == p->before + 1 || step == p->last ||
               step % ap_ceil_div(p->last - p->before, LINES_IN_A_LOG) == 0 ||
               (!p->on_terminal && silence > longest_silence_seconds);
  loss = isnan(loss) ? NAN : loss; /* without its sign */
  if (!stays && !(p->on_terminal && silence > redraw_seconds))
    return;
  p->last_shown = now;
  progress_clear(p);
  if (stays) {
    fprintf(p->log, "step %*" PRId64 "/%" PRId64 "  loss %.5f  %.3f s%s\n",
            snprintf(NULL, 0, "%" PRId64, p->last), step, p->last, loss, seconds,
            skipped ? "  skipped: a gradient is not finite" : "");
    fflush(p->log);
  }
  if (p->on_terminal && step < p->last) {
    double left = (now - p->start) / (double)(step - p->before) * (double)(p->last - step);
    fprintf(stderr, "step %" PRId64 "/%" PRId64 "  loss %.5f  %.0f %s left", step, p->last, loss,
            left < 120 ? left : left / 60, left < 120 ? "s" : "min");
    p->line_is_open = true;
  }
}
