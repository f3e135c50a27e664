/* The library restores the state. What only the command knows, its flags and its place in the input
 * file, travels in the checkpoint's notes. */
#include "tools/autopar/resume.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "passes/options.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/ownership.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"
#include "tools/autopar/clashes.h"

static const char batches_note[] = "run.batches", first_step_note[] = "run.batches-from-step";

static const char way_out[] = "--overwrite";
/* The optimizer's settings that are part of a plan. */
static const char *const compiled_flags[] = {"betas", "eps", "momentum", "weight-decay",
                                             "clip-norm"};

static ap_phrase note_name(const char *flag) {
  ap_phrase name;
  snprintf(name.text, sizeof name.text, "run.%s", flag);
  return name;
}

/* Empty if the saved run did not have the flag, and NULL if that is unknown. */
static const char *saved_flag(const ap_checkpoint_index *index, const char *flag) {
  for (int64_t i = 0; i < index->num_notes; i++)
    if (strcmp(index->notes[i].name, note_name(flag).text) == 0)
      return index->notes[i].value;
  return NULL;
}

static ap_status inherit_option(command *c, const ap_checkpoint_index *index, const char *flag,
                                ap_error *err) {
  const char *saved = saved_flag(index, flag);
  return saved && *saved && !ap_options_get(c->options, flag)
             ? ap_options_set(c->options, flag, saved, err)
             : AP_OK;
}

/* A plan that has been compiled with another rate since then asks for that rate. */
static bool has_own_rate(const ap_plan *stored, const ap_checkpoint_index *index) {
  const char *rate = stored ? ap_plan_setting(stored, "lr") : NULL;
  const char *earlier = saved_flag(index, "compiled-lr");
  return rate && !(earlier && strcmp(rate, earlier) == 0);
}

static ap_status inherit(command *c, const ap_plan *stored, const ap_checkpoint_index *index,
                         ap_error *err) {
  for (int i = 0; !stored && i < AP_COUNT(compiled_flags); i++)
    AP_TRY(inherit_option(c, index, compiled_flags[i], err));
  if (!has_own_rate(stored, index))
    AP_TRY(inherit_option(c, index, "lr", err));
  const char *schedule = saved_flag(index, "lr-schedule");
  return schedule && *schedule && !c->has_lr_schedule
             ? lr_schedule_parse(schedule, err, &c->lr_schedule)
             : AP_OK;
}

/* resume_prepare() refuses a checkpoint that cannot be read, or has another optimizer. */
ap_status resume_inherit_flags(command *c, const ap_plan *stored, ap_error *err) {
  const char *optimizer =
      stored ? ap_plan_optimizer(stored) : ap_options_get(c->options, "optimizer");
  ap_arena arena = {0};
  ap_checkpoint_index index;
  ap_status status = AP_OK;
  if (c->verb == VERB_RUN && c->resume && optimizer &&
      ap_folder_read_index(c->resume, &arena, err, &index) == AP_OK &&
      strcmp(index.optimizer, optimizer) == 0)
    status = inherit(c, stored, &index, err);
  ap_arena_release(&arena);
  if (status != AP_OK)
    ap_error_prefix(err, "%s", c->resume);
  return status;
}

static bool updates(const ap_plan *plan) { return strcmp(ap_plan_optimizer(plan), "none") != 0; }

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
              ap_name_phrase(name).text, c->num_inputs ? "from --input" : "from seeded values");
    }
  }
  return AP_OK;
}

/* A plain argument would get a stale or seeded value in place of the trained one. */
static ap_status check_buffers_are_marked(const command *c, const ap_plan *plan,
                                          const ap_checkpoint_index *index, ap_error *err) {
  for (const ap_saved_tensor *t = index->tensors; t < index->tensors + index->num_tensors; t++)
    for (int64_t i = 0; t->role == AP_BINDING_BUFFER && i < plan->num_tensors; i++) {
      const ap_binding *binding = ap_tensor_binding(plan, i);
      if (binding->role == AP_BINDING_INPUT && strcmp(binding->name, t->name) == 0)
        return ap_fail(err, AP_INVALID,
                       "%s: '%.200s' is a buffer in the checkpoint, so mark it ap.buffer in the "
                       "program",
                       c->resume, t->name);
    }
  return AP_OK;
}

static bool has_role(const ap_plan *plan, ap_binding_role role) {
  for (int64_t i = 0; i < plan->num_tensors; i++)
    if (ap_tensor_binding(plan, i)->role == role)
      return true;
  return false;
}

/* Seeded values would spoil the state, or give results that look real. Only an export of the
 * parameters needs no data. A checkpoint from C does not say what it had. */
static ap_status check_input_is_given(const command *c, const ap_plan *plan,
                                      const ap_checkpoint_index *index, ap_error *err) {
  const char *saved = saved_flag(index, "input");
  bool had_input =
      saved ? *saved : updates(plan) && is_same_file(c->resume, c->checkpoint) && !c->overwrite;
  bool only_exports = plan->trains && !updates(plan) && !c->checkpoint && !c->grads &&
                      !has_role(plan, AP_BINDING_BUFFER);
  if (had_input && c->num_inputs == 0 && has_role(plan, AP_BINDING_INPUT) && !only_exports)
    return ap_fail(err, AP_INVALID,
                   "%s: the checkpoint was trained on data, and without --input this run would go "
                   "on with seeded values; give --input",
                   c->resume);
  return AP_OK;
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
  AP_TRY(check_buffers_are_marked(c, plan, &index, err));
  return check_input_is_given(c, plan, &index, err);
}

/* A run that trains nothing has most likely been given --checkpoint for --resume. */
static ap_status check_training_is_kept(const command *c, ap_error *err) {
  ap_arena arena = {0};
  ap_checkpoint_index old;
  ap_status status = AP_OK;
  if (ap_folder_read_index(c->checkpoint, &arena, err, &old) == AP_OK &&
      strcmp(old.optimizer, "none") != 0)
    status = ap_fail(err, AP_INVALID,
                     "%s: saving here without --optimizer %.20s would lose the training so far; "
                     "--resume alone reads it",
                     c->checkpoint, old.optimizer);
  ap_arena_release(&arena);
  return status;
}

/* Each save asks again, but that would come after the kernels are built. */
static ap_status check_replaced(const command *c, const ap_plan *plan, ap_error *err) {
  if (c->overwrite)
    return AP_OK;
  if (!updates(plan))
    AP_TRY(check_training_is_kept(c, err));
  return is_same_file(c->resume, c->checkpoint)
             ? AP_OK
             : ap_checkpoint_check_ownership(NULL, c->checkpoint, way_out, err);
}

ap_status resume_prepare(const command *c, const ap_plan *plan, ap_error *err, inputs *out_inputs) {
  ap_arena arena = {0};
  *out_inputs =
      (inputs){.is_resumed = c->resume != NULL, .marks_frozen = c->resume || c->checkpoint};
  ap_status status = c->resume ? check_resumed(c, plan, &arena, out_inputs, err) : AP_OK;
  if (status == AP_OK && c->checkpoint)
    status = check_replaced(c, plan, err);
  ap_arena_release(&arena);
  return status == AP_OK && c->checkpoint ? ap_folder_make(c->checkpoint, 0777, err) : status;
}

/* A flag that differs was given on purpose, so it gets a note and no refusal. An empty
 * `value` stands for a flag that is not given. */
static ap_status record_flag(const command *c, ap_session *session, const char *flag,
                             const char *value, ap_error *err) {
  const char *saved = ap_session_note(session, note_name(flag).text);
  const char *usual = ap_option_default(flag, ap_plan_optimizer(session->plan));
  bool are_usual = usual && saved && (!*saved || strcmp(saved, usual) == 0) &&
                   (!*value || strcmp(value, usual) == 0);
  if (saved && !are_usual && strcmp(saved, value) != 0 && !c->is_follower)
    fprintf(stderr, "note: the checkpoint was saved %s --%s%s%.80s, and this run has %s\n",
            *saved ? "with" : "without", flag, *saved ? " " : "", ap_name_phrase(saved).text,
            *value ? value : "none");
  return ap_session_set_note(session, note_name(flag).text, value, err);
}

static ap_status record_flags(const command *c, const ap_plan *plan, ap_session *session,
                              ap_error *err) {
  for (int i = 0; i <= AP_COUNT(compiled_flags); i++) {
    const char *flag = i < AP_COUNT(compiled_flags) ? compiled_flags[i] : "amp";
    const char *value = ap_plan_setting(plan, flag);
    const char *usual = ap_option_default(flag, ap_plan_optimizer(plan));
    bool matters = value && !(usual && strcmp(value, usual) == 0);
    AP_TRY(record_flag(c, session, flag, matters ? value : "", err));
  }
  char rate[32];
  snprintf(rate, sizeof rate, "%.15g", plan->learning_rate);
  if (strtod(rate, NULL) != plan->learning_rate)
    snprintf(rate, sizeof rate, "%.17g", plan->learning_rate);
  AP_TRY(record_flag(c, session, "lr", rate, err));
  AP_TRY(ap_session_set_note(session, note_name("compiled-lr").text, ap_plan_setting(plan, "lr"),
                             err));
  AP_TRY(record_flag(c, session, "input", c->num_inputs ? "FILE" : "", err));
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
    fprintf(stderr,
            "note: the checkpoint's run did not read these batches, so the first batch is next\n");
  snprintf(first_step, sizeof first_step, "%" PRId64, done);
  AP_TRY(ap_session_set_note(session, batches_note, fingerprint ? batches : NULL, err));
  return ap_session_set_note(session, first_step_note, fingerprint ? first_step : NULL, err);
}

static ap_status load(const command *c, ap_session *session, inputs *in, ap_error *err) {
  bool is_needed_again = c->check && !c->is_follower;
  AP_TRY(inputs_feed_frozen(in, session, err));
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

static ap_save_options save_options(const command *c, const ap_plan *plan) {
  return (ap_save_options){.way_out = c->overwrite ? NULL : way_out, .needs_finite = updates(plan)};
}

ap_status resume_start(const command *c, const ap_plan *plan, ap_session *session, inputs *in,
                       ap_error *err) {
  if (!c->resume && !c->checkpoint)
    return AP_OK;
  if (c->resume)
    AP_TRY(load(c, session, in, err));
  if (updates(plan))
    AP_TRY(record_flags(c, plan, session, err));
  AP_TRY(find_next_batch(c, plan, session, in, err));
  ap_save_options options = save_options(c, plan);
  options.is_rehearsal = true;
  return c->checkpoint ? ap_checkpoint_save(session, c->checkpoint, options, err) : AP_OK;
}

ap_status resume_save(const command *c, ap_session *session, ap_error *err) {
  return ap_checkpoint_save(session, c->checkpoint, save_options(c, session->plan), err);
}
