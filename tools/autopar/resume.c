/* The library restores the state. What only the command knows, its flags and its place in the input
 * file, travels in the checkpoint's notes. */
#include "tools/autopar/resume.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "passes/options.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/plan/query.h"

static const char batches_note[] = "run.batches", first_step_note[] = "run.batches-from-step";

static ap_status list_resumed_buffers(const command *c, const ap_plan *plan,
                                      const ap_checkpoint_sources *sources, inputs *in,
                                      ap_error *err) {
  int64_t absent = 0;
  for (int64_t i = 0; i < plan->num_tensors; i++) {
    const char *name = ap_tensor_binding(plan, i)->name;
    if (ap_tensor_binding(plan, i)->role != AP_BINDING_BUFFER)
      continue;
    if (sources->saved[i] || sources->noted[i]) {
      if (!ap_map_insert(&in->resumed_buffers, &in->arena, name, strlen(name), 0, NULL))
        return ap_out_of_memory(err);
    } else if (absent++ == 0 && !c->is_follower) {
      fprintf(stderr, "note: buffers that the checkpoint lacks, such as '%s', start %s\n",
              ap_name_phrase(name).text, c->input ? "from --input" : "from seeded values");
    }
  }
  return AP_OK;
}

/* The program may have left out an ap.buffer, and would then read a stale or seeded value. */
static void note_unused_buffers(const ap_checkpoint_index *index, const inputs *in) {
  for (int64_t i = 0; i < index->num_tensors; i++) {
    const char *name = index->tensors[i].name;
    if (index->tensors[i].role == AP_BINDING_BUFFER &&
        !ap_map_find(&in->resumed_buffers, name, strlen(name))) {
      fprintf(stderr,
              "note: the checkpoint's buffers that are no ap.buffer here, such as '%s', are not "
              "loaded\n",
              ap_name_phrase(name).text);
      return;
    }
  }
}

static ap_status check_resumed(const command *c, const ap_plan *plan, ap_arena *arena, inputs *in,
                               ap_error *err) {
  ap_checkpoint_index index;
  ap_checkpoint_sources sources;
  AP_TRY(ap_folder_read_index(c->resume, arena, err, &index));
  ap_status status = ap_checkpoint_match(&index, plan, arena, err, &sources);
  if (status != AP_OK) {
    ap_error_prefix(err, "%s", c->resume);
    return status;
  }
  AP_TRY(list_resumed_buffers(c, plan, &sources, in, err));
  if (!c->is_follower)
    note_unused_buffers(&index, in);
  return AP_OK;
}

/* A run that trains nothing has most likely been given --checkpoint for --resume. */
static ap_status check_replaced(const command *c, const ap_plan *plan, ap_arena *arena,
                                ap_error *err) {
  ap_checkpoint_index old;
  ap_error ignored;
  if (ap_folder_read_index(c->checkpoint, arena, &ignored, &old) != AP_OK)
    return AP_OK;
  if (strcmp(ap_plan_optimizer(plan), "none") == 0 && strcmp(old.optimizer, "none") != 0)
    return ap_fail(err, AP_INVALID,
                   "%s: saving here without --optimizer %.20s would lose the training so far; "
                   "--resume alone reads it",
                   c->checkpoint, old.optimizer);
  if (!c->is_follower && !is_same_file(c->resume, c->checkpoint))
    fprintf(stderr,
            "note: %s holds a checkpoint of step %" PRId64
            ", which this run does not resume and will replace\n",
            c->checkpoint, old.steps_done);
  return AP_OK;
}

ap_status resume_prepare(const command *c, const ap_plan *plan, ap_error *err, inputs *out_inputs) {
  ap_arena arena = {0};
  *out_inputs = (inputs){.is_resumed = c->resume != NULL};
  ap_status status = c->resume ? check_resumed(c, plan, &arena, out_inputs, err) : AP_OK;
  if (status == AP_OK && c->checkpoint)
    status = check_replaced(c, plan, &arena, err);
  ap_arena_release(&arena);
  return status == AP_OK && c->checkpoint ? ap_folder_make(c->checkpoint, 0777, err) : status;
}

/* A flag may change on purpose, so one that was forgotten gets a note and no refusal. An empty
 * `value` stands for a flag that is not given. */
static ap_status record_flag(const command *c, ap_session *session, const char *flag,
                             const char *value, ap_error *err) {
  char name[64];
  snprintf(name, sizeof name, "run.%s", flag);
  const char *saved = ap_session_note(session, name);
  if (saved && strcmp(saved, value) != 0 && !c->is_follower)
    fprintf(stderr, "note: the checkpoint was saved %s --%s%s%.80s, and this run has %s\n",
            *saved ? "with" : "without", flag, *saved ? " " : "", ap_name_phrase(saved).text,
            *value ? value : "none");
  return ap_session_set_note(session, name, value, err);
}

static ap_status record_flags(const command *c, const ap_plan *plan, ap_session *session,
                              ap_error *err) {
  static const char *const flags[] = {"betas",        "eps",       "momentum",
                                      "weight-decay", "clip-norm", "amp"};
  for (int i = 0; i < AP_COUNT(flags); i++) {
    const char *value = ap_plan_setting(plan, flags[i]);
    const char *usual = ap_option_default(flags[i], ap_plan_optimizer(plan));
    bool matters = value && !(usual && strcmp(value, usual) == 0);
    AP_TRY(record_flag(c, session, flags[i], matters ? value : "", err));
  }
  char rate[32];
  snprintf(rate, sizeof rate, "%.9g", plan->learning_rate);
  AP_TRY(record_flag(c, session, "lr", rate, err));
  AP_TRY(record_flag(c, session, "input", c->input ? "FILE" : "", err));
  return record_flag(c, session, "lr-schedule", lr_schedule_phrase(&c->lr_schedule).text, err);
}

/* A file is known by its first batch, so it may have been renamed or have grown. */
static ap_status find_next_batch(const command *c, const ap_plan *plan, ap_session *session,
                                 inputs *in, ap_error *err) {
  uint64_t fingerprint;
  AP_TRY(inputs_fingerprint(in, plan, err, &fingerprint));
  char batches[32], first_step[32];
  snprintf(batches, sizeof batches, "%016" PRIx64, fingerprint);
  const char *saved = ap_session_note(session, batches_note);
  const char *since = ap_session_note(session, first_step_note);
  int64_t done = ap_session_steps_done(session);
  if (fingerprint && saved && since && strcmp(saved, batches) == 0)
    return inputs_seek(in, c, plan, done - ap_min(ap_max(strtoll(since, NULL, 10), 0), done), err);
  if (fingerprint && done > 0 && !c->is_follower)
    fprintf(stderr, "note: the checkpoint's run did not read %s, so its first batch is next\n",
            c->input);
  snprintf(first_step, sizeof first_step, "%" PRId64, done);
  AP_TRY(ap_session_set_note(session, batches_note, fingerprint ? batches : NULL, err));
  return ap_session_set_note(session, first_step_note, fingerprint ? first_step : NULL, err);
}

static ap_status load(const command *c, ap_session *session, inputs *in, ap_error *err) {
  bool is_needed_again = c->check && !c->is_follower;
  AP_TRY(ap_checkpoint_load(session, c->resume, is_needed_again, err, &in->checkpoint));
  int64_t seed = ap_checkpoint_index_of(in->checkpoint)->seed;
  if (c->seed != 0 && c->seed != seed && !c->is_follower)
    fprintf(stderr, "note: the checkpoint's seed, %" PRId64 ", takes the place of --seed\n", seed);
  if (!is_needed_again) {
    ap_checkpoint_close(in->checkpoint);
    in->checkpoint = NULL;
  }
  return AP_OK;
}

ap_status resume_start(const command *c, const ap_plan *plan, ap_session *session, inputs *in,
                       ap_error *err) {
  if (!c->resume && !c->checkpoint)
    return AP_OK;
  if (c->resume)
    AP_TRY(load(c, session, in, err));
  if (strcmp(ap_plan_optimizer(plan), "none") != 0)
    AP_TRY(record_flags(c, plan, session, err));
  AP_TRY(find_next_batch(c, plan, session, in, err));
  return c->checkpoint ? ap_checkpoint_rehearse(session, c->checkpoint, err) : AP_OK;
}
