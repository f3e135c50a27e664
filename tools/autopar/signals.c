#include "tools/autopar/signals.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/error.h"

static const int deferred[] = {SIGINT, SIGTERM, SIGHUP, SIGUSR1};
/* timeout(1) sends its signal to the process and then to its group, which is one request. */
enum { ECHO_MILLISECONDS = 50 };

static struct sigaction earlier[AP_COUNT(deferred)];
static atomic_int received;
static atomic_bool is_urgent;
static atomic_llong first_interrupt; /* in milliseconds; 0 until there is one */

static bool is_second_interrupt(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  long long now = time.tv_sec * 1000LL + time.tv_nsec / 1000000, first = 0;
  return !atomic_compare_exchange_strong(&first_interrupt, &first, now) &&
         now - first > ECHO_MILLISECONDS;
}

static void note_signal(int number, siginfo_t *info, void *context) {
  (void)context;
  /* A shell starts its background jobs so, to keep the terminal's Ctrl-C from them. */
  if (number == SIGINT && earlier[0].sa_handler == SIG_IGN && info->si_code == SI_KERNEL)
    return;
  if (number == SIGINT && is_second_interrupt()) {
    signal(SIGINT, SIG_DFL);
    raise(SIGINT);
    return;
  }
  int none = 0;
  if (!atomic_compare_exchange_strong(&received, &none, number))
    return;
  is_urgent = true;
  static const char line[] = "\nstopping; a second Ctrl-C stops at once\n";
  if (number == SIGINT && isatty(STDERR_FILENO))
    (void)!write(STDERR_FILENO, line, sizeof line - 1);
}

static void note_warning(int number) {
  (void)number;
  is_urgent = true;
}

void signals_defer(bool has_checkpoint, bool is_launched) {
  if (has_checkpoint && is_launched)
    sigaction(SIGCONT, &(struct sigaction){.sa_handler = note_warning, .sa_flags = SA_RESTART},
              NULL);
  /* A Ctrl-C also ends a `tee` that reads our lines, and that must not cost the checkpoint. */
  if (has_checkpoint)
    signal(SIGPIPE, SIG_IGN);
  struct sigaction action = {.sa_sigaction = note_signal, .sa_flags = SA_SIGINFO | SA_RESTART};
  for (int i = 0; i < AP_COUNT(deferred); i++) {
    sigaction(deferred[i], NULL, &earlier[i]);
    bool is_under_nohup = deferred[i] == SIGHUP && earlier[i].sa_handler == SIG_IGN;
    if (!is_under_nohup)
      sigaction(deferred[i], &action, NULL);
  }
}

void signals_restore(void) {
  for (int i = 0; i < AP_COUNT(deferred); i++)
    sigaction(deferred[i], &earlier[i], NULL);
}

bool signals_warn_if_too_slow(double seconds) {
  if (seconds < 1.5 || !getenv("OMPI_COMM_WORLD_RANK") ||
      getenv("OMPI_MCA_odls_base_sigkill_timeout"))
    return false;
  fputs("note: after a Ctrl-C, mpirun allows 2 s, and this run may need more; to stop it, send "
        "mpirun SIGUSR1\n",
        stderr);
  return true;
}

int signals_received(void) { return received; }

atomic_bool *signals_urgency(void) { return &is_urgent; }
