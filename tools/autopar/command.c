/* Flags that concern only running are rows of a table here. Any other goes to the options. */
#include "tools/autopar/command.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "autopar/search.h"
#include "base/text.h"

typedef enum value_kind {
  SWITCH,
  PATH,
  INPUT,
  OUTPUT,
  INTEGER,
  BYTES,
  SECONDS,
  LR_SCHEDULE
} value_kind;

typedef struct flag {
  ap_option_info info;
  value_kind kind;
  size_t offset;
  int64_t least; /* of an integer */
} flag;

#define AT(field) offsetof(command, field)
static const flag flags[] = {
    {{"input", "FILE",
      "safetensors, a Hugging Face folder or its index; may repeat (seeded values)"},
     INPUT,
     AT(inputs),
     0},
    {{"output", "FILE", "write the last step's results, the buffers and the trained parameters"},
     OUTPUT,
     AT(output),
     0},
    {{"grads", NULL, "add NAME.grad, the gradients before clipping, to the output"},
     SWITCH,
     AT(grads),
     0},
    {{"steps", "N", "how many steps to run (1)"}, INTEGER, AT(steps), 1},
    {{"seed", "N", "of dropout and of seeded values (0)"}, INTEGER, AT(seed), INT64_MIN},
    {{"lr-schedule", "SCHEDULE", "constant, or as warmup=100,cosine=1000,min=0.1"},
     LR_SCHEDULE,
     AT(lr_schedule),
     0},
    {{"checkpoint", "DIR", "save the state there after the last step, and when told to stop"},
     PATH,
     AT(checkpoint),
     0},
    {{"checkpoint-every", "N", "also save after every Nth step"}, INTEGER, AT(checkpoint_every), 1},
    {{"resume", "DIR", "continue from a checkpoint, for --steps further steps"},
     PATH,
     AT(resume),
     0},
    {{"overwrite", NULL, "let a save replace a checkpoint that this run neither resumed nor wrote"},
     SWITCH,
     AT(overwrite),
     0},
    {{"check", NULL, "also run the program on one CPU rank, and fail if they differ"},
     SWITCH,
     AT(check),
     0},
    {{"report", "FILE", "write the run's report as JSON"}, OUTPUT, AT(report), 0},
    {{"trace", "FILE", "write the last step's timeline, for Perfetto"}, OUTPUT, AT(trace), 0},
    {{"json", NULL, "print the report as JSON, and other lines to standard error"},
     SWITCH,
     AT(json),
     0},
    {{"html", "FILE", "where explain writes a page with the schedule"}, OUTPUT, AT(html), 0},
    {{"rank", "N", "report on this rank only"}, INTEGER, AT(rank), 0},
    {{"timeout", "SECONDS", "how long to wait for a rank (600)"}, SECONDS, AT(timeout_seconds), 0},
    {{"auto", NULL, "take the best strategy of search; the flags that are given stay"},
     SWITCH,
     AT(chooses),
     0},
    {{"ranks", "N", "for search, --auto and probe (the mesh's, or the launcher's)"},
     INTEGER,
     AT(ranks),
     1},
    {{"memory", "70GB", "what a rank has, for search and --auto (the cluster's)"},
     BYTES,
     AT(memory_bytes),
     0},
    {{"o", "FILE", "where compile writes the plan, and probe the cluster"},
     OUTPUT,
     AT(plan_path),
     0},
    {{"help", NULL, "print this text"}, SWITCH, AT(help), 0},
    {{"version", NULL, "print the version"}, SWITCH, AT(version), 0},
};

static const char *const verbs[] = {[VERB_RUN] = "run",
                                    [VERB_COMPILE] = "compile",
                                    [VERB_EXPLAIN] = "explain",
                                    [VERB_SEARCH] = "search",
                                    [VERB_PROBE] = "probe"};

#define VERBS "run, compile, explain, search or probe"

static int index_in(const char *const *names, int count, const char *name) {
  for (int i = 0; i < count; i++)
    if (strcmp(names[i], name) == 0)
      return i;
  return -1;
}

const char *command_dashes(const char *name) { return name[0] && !name[1] ? "-" : "--"; }

/* Spaces may follow a number, as they may precede it. */
static bool took_all(const char *value, const char *end) {
  return end != value && !end[strspn(end, " \t\r\n")];
}

static ap_status store(command *c, const flag *f, const char *value, ap_error *err) {
  void *field = (char *)c + f->offset;
  char *end = NULL;
  const char *expected = NULL;
  errno = 0;
  switch (f->kind) {
  case SWITCH:
    *(bool *)field = strcmp(value, "true") == 0;
    expected = *(bool *)field || strcmp(value, "false") == 0 ? NULL : "true or false";
    break;
  case PATH:
  case OUTPUT:
    *(const char **)field = f->kind == OUTPUT && strcmp(value, "-") == 0 ? "/dev/stdout" : value;
    expected = *value ? NULL : "a file name";
    break;
  case INPUT:
    if (c->num_inputs == MOST_INPUTS)
      return ap_fail(err, AP_BAD_OPTION, "--input is over the limit of %d times; give an index",
                     MOST_INPUTS);
    c->inputs[c->num_inputs++] = value;
    expected = *value ? NULL : "a file name";
    break;
  case INTEGER:
    *(int64_t *)field = strtoll(value, &end, 10);
    if (!took_all(value, end) || errno || *(int64_t *)field < f->least)
      expected = f->least < 0 ? "a whole number"
                 : f->least   ? "a whole number, 1 or more"
                              : "a whole number, 0 or more";
    break;
  case BYTES:
    expected =
        ap_parse_bytes(value, field) ? NULL : "an amount with a unit, such as 70GB or 1.5GiB";
    break;
  case SECONDS:
    *(double *)field = strtod(value, &end);
    expected = !took_all(value, end) || !(*(double *)field > 0) ? "a number above 0" : NULL;
    break;
  case LR_SCHEDULE:
    c->has_lr_schedule = true;
    if (lr_schedule_parse(value, err, field) == AP_OK)
      break;
    ap_error_prefix(err, "--%s '%.200s'", f->info.name, value);
    return AP_BAD_OPTION;
  }
  if (expected)
    return ap_fail(err, AP_BAD_OPTION, "%s%s '%.200s': expected %s", command_dashes(f->info.name),
                   f->info.name, value, expected);
  return AP_OK;
}

const ap_option_info *command_flag_at(int index) {
  return index < AP_COUNT(flags) ? &flags[index].info : NULL;
}

/* The table's flags, and then the options. NULL after the last. */
static const ap_option_info *info_at(int index) {
  return index < AP_COUNT(flags) ? &flags[index].info : ap_option_info_at(index - AP_COUNT(flags));
}

static ap_status refuse_unknown(const char *name, ap_error *err) {
  ap_nearest nearest = {.wanted = name};
  for (int i = 0; info_at(i); i++)
    ap_nearest_offer(&nearest, info_at(i)->name);
  if (nearest.best)
    return ap_fail(err, AP_BAD_OPTION, "there is no flag '%s%s'; did you mean '%s%s'?",
                   command_dashes(name), name, command_dashes(nearest.best), nearest.best);
  return ap_fail(err, AP_BAD_OPTION, "there is no flag '%s%s'", command_dashes(name), name);
}

typedef struct parser {
  command *command;
  char **next; /* ends with NULL */
} parser;

static ap_status parse_flag(parser *p, const char *word, ap_error *err) {
  char name[64];
  word = strcmp(word, "-h") == 0 ? "help" : word + (word[1] == '-' ? 2 : 1);
  const char *value = strchr(word, '=');
  snprintf(name, sizeof name, "%.*s", (int)strcspn(word, "="), word);
  int index = 0;
  while (info_at(index) && strcmp(info_at(index)->name, name) != 0)
    index++;
  const ap_option_info *info = info_at(index);
  if (!info)
    return refuse_unknown(name, err);

  if (value)
    value++;
  else if (!info->value_name)
    value = "true";
  else if (*p->next && strncmp(*p->next, "--", 2) != 0)
    value = *p->next++;
  else
    return ap_fail(err, AP_BAD_OPTION, "%s%s needs a value", command_dashes(name), name);

  return index < AP_COUNT(flags) ? store(p->command, &flags[index], value, err)
                                 : ap_options_set(p->command->options, name, value, err);
}

static ap_status parse_verb(const char *word, ap_error *err, verb *out_verb) {
  if (!word)
    return ap_fail(err, AP_BAD_OPTION, "expected " VERBS);
  int index = index_in(verbs, AP_COUNT(verbs), word);
  if (index >= 0) {
    *out_verb = (verb)index;
    return AP_OK;
  }
  ap_nearest nearest = {.wanted = word};
  for (int i = 0; i < AP_COUNT(verbs); i++)
    ap_nearest_offer(&nearest, verbs[i]);
  ap_error_set(err, "expected " VERBS ", not '%.200s'", word);
  ap_nearest_suggest(&nearest, err);
  return AP_BAD_OPTION;
}

bool command_reads_standard_input(const command *c) {
  return index_in(c->inputs, c->num_inputs, "-") >= 0 || (c->source && strcmp(c->source, "-") == 0);
}

ap_status command_parse(int argc, char **argv, ap_error *err, command *out_command) {
  command *c = out_command;
  *c = (command){.steps = 1, .rank = AP_ALL_RANKS};
  AP_TRY(ap_options_create(err, &c->options));
  parser p = {.command = c, .next = argv + (argc > 0)};
  const char *words[3] = {0};
  int num_words = 0;
  for (bool flags_ended = false; *p.next;) {
    const char *word = *p.next++;
    if (!flags_ended && strcmp(word, "--") == 0)
      flags_ended = true;
    else if (!flags_ended && word[0] == '-' && word[1])
      AP_TRY(parse_flag(&p, word, err));
    else if (num_words < AP_COUNT(words))
      words[num_words++] = word;
  }
  c->help |= words[0] && strcmp(words[0], "help") == 0;
  if (c->help || c->version)
    return AP_OK;

  AP_TRY(parse_verb(words[0], err, &c->verb));
  c->source = words[1];
  if (c->verb == VERB_PROBE)
    return c->source
               ? ap_fail(err, AP_BAD_OPTION, "probe takes no program, but got '%.200s'", c->source)
           : !c->plan_path ? ap_fail(err, AP_BAD_OPTION, "probe needs -o CLUSTER")
                           : AP_OK;
  if (c->verb != VERB_SEARCH && !c->chooses && (c->ranks || c->memory_bytes))
    return ap_fail(err, AP_BAD_OPTION, "--%s needs --auto", c->ranks ? "ranks" : "memory");
  if (!c->source)
    return ap_fail(err, AP_BAD_OPTION, "%s needs a program", verbs[c->verb]);
  if (words[2])
    return ap_fail(err, AP_BAD_OPTION, "expected one program, but got '%.200s' and '%.200s'",
                   words[1], words[2]);
  if (c->verb == VERB_COMPILE && !c->plan_path)
    return ap_fail(err, AP_BAD_OPTION, "compile needs -o PLAN");
  if (c->verb == VERB_RUN && index_in(c->inputs, c->num_inputs, "-") >= 0 &&
      strcmp(c->source, "-") == 0)
    return ap_fail(err, AP_BAD_OPTION, "the program and --input cannot both be standard input");
  if (c->verb == VERB_RUN && c->checkpoint_every > 0 && !c->checkpoint)
    return ap_fail(err, AP_BAD_OPTION, "--checkpoint-every needs --checkpoint DIR");
  return AP_OK;
}

static bool is_standard_output(const char *path) {
  struct stat file, output;
  return path && stat(path, &file) == 0 && fstat(STDOUT_FILENO, &output) == 0 &&
         !S_ISCHR(file.st_mode) && file.st_dev == output.st_dev && file.st_ino == output.st_ino;
}

FILE *command_log(const command *c) {
  bool is_taken = c->json || is_standard_output(c->output) || is_standard_output(c->report) ||
                  is_standard_output(c->trace) || is_standard_output(c->html);
  return is_taken ? stderr : stdout;
}

void command_print_help(FILE *stream) {
  fputs("autopar turns a training step for one device into a plan for many, and runs it.\n\n"
        "  autopar run     PROGRAM|PLAN [flags]      compile if needed, then run\n"
        "  autopar compile PROGRAM -o PLAN [flags]   a plan runs without the compiler\n"
        "  autopar explain PROGRAM|PLAN [flags]      what a run would do and cost\n"
        "  autopar search  PROGRAM [flags]           the best strategies that fit, fastest first\n"
        "  autopar probe   -o CLUSTER [flags]        measure these ranks, for --cluster\n\n"
        "PROGRAM is an .mlir file, or - for standard input.\n\nRunning:\n",
        stream);
  for (int i = 0; info_at(i); i++) {
    const ap_option_info *info = info_at(i);
    char usage[128];
    snprintf(usage, sizeof usage, "%s%s %s", command_dashes(info->name), info->name,
             info->value_name ? info->value_name : "");
    fprintf(stream, "%s  %-28s %s\n", i == AP_COUNT(flags) ? "\nStrategy:\n" : "", usage,
            info->help);
  }
}
