/* What the ranks of one kind do, in order, and where their buffers lie. Ranks are of one kind if
 * they belong to the same meshes. */
#ifndef AP_CODEGEN_TIMELINE_H
#define AP_CODEGEN_TIMELINE_H

#include "codegen/schedule.h"

enum { AP_NONE = -1 };

typedef struct ap_moment {
  const ap_action *action;
  int64_t micro_batch;
  ap_stream stream;
  int64_t waits_for; /* the event that compute awaits first, or AP_NONE */
  bool syncs;        /* its stream first waits for the compute stream */
  int64_t event;     /* recorded after it, or AP_NONE */
} ap_moment;

/* The moments from the first use of a storage, in one micro-batch, to its last. */
typedef struct ap_span {
  struct ap_span *owner; /* whose bytes it has: itself, unless it took over a dead input's */
  int64_t first, last;
  int64_t bytes, offset;
  int64_t written, read; /* 1 + the moment of the latest collective to do so */
} ap_span;

typedef struct ap_timeline_job {
  const ap_timed_job *job;
  bool is_transfer;
  int64_t first, count; /* moments */
} ap_timeline_job;

typedef struct ap_timeline {
  AP_VEC(const ap_mesh *) meshes;
  ap_arena arena; /* of all that follows */
  AP_VEC(ap_timeline_job) jobs;
  AP_VEC(ap_moment) moments;
  ap_span *
      *spans; /* by storage, and then by micro-batch where each has its own; NULL if not held */
  AP_VEC(ap_span *) used;
  int64_t arena_bytes;
} ap_timeline;

/* NULL for the far side of a collective. */
static inline ap_span *ap_span_at(const ap_timeline *timeline, const ap_moment *moment, int use) {
  const ap_storage *storage = moment->action->uses[use].storage;
  ap_span *spans = timeline->spans[storage->id];
  return spans && storage->is_per_micro_batch ? &spans[moment->micro_batch] : spans;
}

typedef AP_VEC(ap_timeline) ap_timelines;

/* One timeline for each kind of rank, with only its meshes filled in. */
AP_NODISCARD ap_status ap_list_rank_kinds(ap_schedule *schedule, ap_timelines *out_timelines);

/* Fills the moments and the spans, but for their offsets. */
AP_NODISCARD ap_status ap_build_timeline(ap_schedule *schedule, ap_timeline *timeline);
/* Gives collectives a stream of their own, with the events that keep that safe. */
AP_NODISCARD ap_status ap_assign_streams(ap_schedule *schedule, ap_timeline *timeline);
/* Fills the offsets and the arena's size. */
AP_NODISCARD ap_status ap_place_buffers(ap_schedule *schedule, ap_timeline *timeline);

#endif
