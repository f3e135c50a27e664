/* Signals that ask a run to stop: SIGINT, SIGTERM, SIGHUP, and SIGUSR1, which launchers pass on
 * without killing. mpirun and Slurm send SIGCONT before their SIGTERM, so under a launcher that one
 * asks for a save. */
#ifndef AP_TOOLS_AUTOPAR_SIGNALS_H
#define AP_TOOLS_AUTOPAR_SIGNALS_H

#include <stdatomic.h>
#include <stdbool.h>

/* From here on they are only noted, except that a second Ctrl-C ends the process. */
void signals_defer(bool has_checkpoint, bool is_launched);
/* They do again what they did before. */
void signals_restore(void);
/* Prints a note, and says so, if the launcher would kill a run that needs `seconds` to stop. */
bool signals_warn_if_too_slow(double seconds);
/* The first that came, or 0. */
int signals_received(void);
/* Set by each of them, and cleared by the reader. */
atomic_bool *signals_urgency(void);

#endif
