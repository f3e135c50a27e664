/* Shows training as it goes: a line that stays for some of the steps, and on a terminal a line that
 * follows every step. */
#ifndef AP_TOOLS_AUTOPAR_PROGRESS_H
#define AP_TOOLS_AUTOPAR_PROGRESS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

typedef struct progress {
  FILE *log;
  int64_t before, last; /* the steps done when the run starts, and when it ends */
  bool on_terminal, line_is_open;
  double start, step_start, last_shown;
} progress;

progress progress_start(FILE *log, int64_t before, int64_t last);
/* `step` counts from 1, with the steps before the run. A skipped step's line always stays. */
void progress_show(progress *p, int64_t step, double loss, bool skipped);
/* Keeps what came after a step, such as a save, out of the next one's time. */
void progress_begin_step(progress *p);
/* Clears the terminal's line. */
void progress_clear(progress *p);

#endif
