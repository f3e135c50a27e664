/* The last timed step in Chrome's trace format: a track for each rank, with its jobs and, inside
 * them, its instructions. Events are written one at a time, since a step may have millions. */
#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <string.h>

#include "runtime/io/file.h"
#include "runtime/plan/instructions.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"

typedef struct trace {
  ap_file_writer writer;
  const ap_executor *rank; /* the one in hand */
  double origin;
  bool failed;
} trace;

ap_status ap_session_start_trace(ap_session *session, ap_error *err) {
  AP_TAKE_TURN(session, err);
  session->is_traced = true;
  return AP_OK;
}

static int append_piece(const char *bytes, size_t size, void *writer) {
  ap_file_append(writer, bytes, size);
  return 0;
}

/* Releases the event. */
static void write_event(trace *t, const char *before, json_t *event) {
  ap_file_append(&t->writer, before, strlen(before));
  t->failed |= json_dump_callback(event, append_piece, &t->writer, JSON_REAL_PRECISION(15)) != 0;
  json_decref(event);
}

/* In whole nanoseconds, so that rounding cannot push an instruction out of its job. */
static double nanoseconds_at(const trace *t, const double *time) {
  return round((*time - t->origin) * 1e9);
}

static void write_slice(trace *t, const char *category, json_t *name, const double *times,
                        int64_t count, json_t *details) {
  double start = nanoseconds_at(t, times), length = nanoseconds_at(t, times + count) - start;
  write_event(t, ",\n",
              json_pack("{sssssosisIsfsfso}", "ph", "X", "cat", category, "name", name, "pid", 0,
                        "tid", (json_int_t)t->rank->rank, "ts", start / 1e3, "dur", length / 1e3,
                        "args", details));
}

/* Leaves out text that is empty or is not UTF-8. */
static void add_detail(json_t *details, const char *key, const char *text) {
  if (text && *text)
    json_object_set_new(details, key, json_string(text));
}

static void write_instruction(trace *t, const ap_instruction *instruction, const double *times) {
  const ap_executor *e = t->rank;
  json_t *details = json_object();
  add_detail(details, "source", instruction->location);
  if (instruction->num_read < instruction->num_buffers) {
    int64_t written = ap_operand(e->program, instruction, instruction->num_read)->type;
    add_detail(details, "result",
               written < 0 ? "" : ap_shape_phrase(&e->plan->types[written]).text);
  }
  int64_t size = ap_bucket_size(instruction);
  if (instruction->opcode == AP_OP_LAUNCH) {
    write_slice(t, "kernel", json_sprintf("kernel %" PRId64, instruction->kernels.items[0]), times,
                1, details);
  } else if (instruction->opcode == AP_OP_CALL) {
    add_detail(details, "spec", instruction->spec);
    write_slice(t, instruction->name, json_string(instruction->name), times, 1, details);
  } else if (instruction->opcode == AP_OP_TEST || instruction->opcode == AP_OP_ROUND) {
    const char *name = ap_instruction_name(instruction);
    write_slice(t, name, json_string(name), times, 1, details);
  } else {
    add_detail(details, "cause", instruction->cause);
    json_object_set_new(details, "tensors", json_integer(size));
    write_slice(t, "collective", json_string(ap_step_name(instruction->collective)), times, size,
                details);
  }
}

static void write_job(trace *t, const ap_job *job, const double *times) {
  json_t *name = job->kind == 'P' || job->kind == 'O'
                     ? json_sprintf("%c", job->kind)
                     : json_sprintf("%c %" PRId64, job->kind, job->micro_batch);
  write_slice(t, "job", name, times, job->count,
              json_pack("{sIsI}", "micro_batch", (json_int_t)job->micro_batch, "chunk",
                        (json_int_t)job->chunk));
  const ap_instruction *instructions = &t->rank->program->instructions[job->first];
  for (int64_t i = 0; i < job->count; i += ap_bucket_size(&instructions[i]))
    if (instructions[i].opcode != AP_OP_RECORD && instructions[i].opcode != AP_OP_WAIT)
      write_instruction(t, &instructions[i], times + i);
}

static json_t *track_name(const char *kind, int64_t rank, json_t *name) {
  return json_pack("{sssssisIs{so}}", "ph", "M", "name", kind, "pid", 0, "tid", (json_int_t)rank,
                   "args", "name", name);
}

static void write_events(trace *t, const ap_session *session) {
  const char *method = session->plan->target == AP_TARGET_CUDA
                           ? "host times, waiting for the GPU after each instruction: no overlap"
                           : "wall-clock times";
  write_event(t, "{\"traceEvents\": [\n",
              track_name("process_name", session->first_rank,
                         json_sprintf("autopar, step %" PRId64 " (%s)",
                                      ap_session_steps_done(session), method)));
  for (t->rank = session->ranks; t->rank < session->ranks + session->num_ranks; t->rank++) {
    int64_t rank = t->rank->rank;
    write_event(t, ",\n", track_name("thread_name", rank, json_sprintf("rank %" PRId64, rank)));
    const double *times = t->rank->times;
    for (int64_t i = 0; i < t->rank->program->num_jobs; i++) {
      write_job(t, &t->rank->program->jobs[i], times);
      times += t->rank->program->jobs[i].count;
    }
  }
  ap_file_append(&t->writer, "\n]}\n", 4);
}

ap_status ap_session_write_trace(const ap_session *session, const char *path, ap_error *err) {
  AP_TAKE_TURN(session, err);
  trace t = {.origin = INFINITY};
  for (int64_t i = 0; i < session->num_ranks; i++) {
    const double *times = session->ranks[i].times;
    if (session->failed || !times || times[0] == 0)
      return ap_fail(err, AP_INVALID, "there is no trace, since no timed step has finished");
    t.origin = fmin(t.origin, times[0]);
  }
  AP_TRY(ap_file_begin(path, err, &t.writer));
  write_events(&t, session);
  if (!t.failed)
    return ap_file_commit(&t.writer, true, err);
  ap_file_abandon(&t.writer);
  return ap_out_of_memory(err);
}
