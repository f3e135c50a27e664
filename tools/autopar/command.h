/* What the command line asks for. */
#ifndef AP_TOOLS_AUTOPAR_COMMAND_H
#define AP_TOOLS_AUTOPAR_COMMAND_H

#include <stdio.h>

#include "autopar/options.h"
#include "autopar/runtime.h"
#include "base/error.h"
#include "tools/autopar/lr_schedule.h"

typedef enum verb { VERB_RUN, VERB_COMPILE, VERB_EXPLAIN, VERB_SEARCH, VERB_PROBE } verb;

enum { MOST_INPUTS = 256 };

/* Text is borrowed from the arguments, and NULL where a flag was not given. */
typedef struct command {
  verb verb;
  const char *source; /* a program or a plan */
  const char *inputs[MOST_INPUTS];
  int num_inputs;
  const char *output, *report, *trace, *html, *plan_path, *checkpoint, *resume;
  int64_t steps, seed, rank;
  int64_t checkpoint_every;    /* 0 for only after the last step */
  int64_t ranks, memory_bytes; /* 0 if not given */
  double timeout_seconds;
  lr_schedule lr_schedule;
  bool has_lr_schedule; /* one was given, be it constant */
  bool chooses, grads, check, overwrite, json, help, version;
  bool is_follower; /* a launcher's rank other than 0, which writes and prints nothing but errors */
  ap_options *options; /* the strategy */
} command;

/* Whether or not it fails, the caller destroys `out_command->options`. */
AP_NODISCARD ap_status command_parse(int argc, char **argv, ap_error *err, command *out_command);
void command_print_help(FILE *stream);

bool command_reads_standard_input(const command *c);

/* Lists the flags that are not options of the strategy; NULL after the last. */
const ap_option_info *command_flag_at(int index);
/* What goes before a flag's name. */
const char *command_dashes(const char *name);

/* Where lines for people go: standard output, unless that carries JSON or one of the files. */
FILE *command_log(const command *c);

#endif
