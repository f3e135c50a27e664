/* Signals that ask a run to stop after its step: SIGINT, SIGTERM, SIGHUP, and SIGUSR1, which
 * launchers pass on without killing. */
#ifndef AP_TOOLS_AUTOPAR_SIGNALS_H
#define AP_TOOLS_AUTOPAR_SIGNALS_H

#include <stdbool.h>

/* From here on they are only noted, except that a second Ctrl-C ends the process. */
void signals_defer(bool has_checkpoint);
/* They do again what they did before. */
void signals_restore(void);
/* Prints a note, and says so, if the launcher would kill a run that needs `seconds` to stop. */
bool signals_warn_if_too_slow(double seconds);
/* The first that came, or 0. */
int signals_received(void);

#endif
