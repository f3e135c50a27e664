/* What the ranks of one kind do, and where their buffers lie. Ranks are of one kind if they belong
 * to the same meshes.
 *
 * The timeline has each routine once, in the order of its first job, however many micro-batches run
 * it. So nothing after the list of jobs grows with their number. */
#ifndef AP_CODEGEN_TIMELINE_H
#define AP_CODEGEN_TIMELINE_H

#include "codegen/schedule.h"

enum { AP_NONE = -1 };

/* A record or a wait. */
typedef struct ap_sync {
  ap_opcode opcode;
  ap_stream stream;
  int64_t event, slots;
} ap_sync;

typedef AP_VEC(ap_sync) ap_syncs;

/* These ranks' part of a routine. */
typedef struct ap_body {
  ap_job_key key;
  bool is_transfer;
  bool is_looped;       /* it is a job of a micro-batch, in a step that has several */
  int64_t first, count; /* moments */
  int64_t order;        /* among the bodies */
  int64_t *jobs; /* if looped: by micro-batch, its job or AP_NONE; all sizes have the same table */
} ap_body;

typedef struct ap_moment {
  const ap_action *action;
  const ap_body *body;
  ap_stream stream;
  ap_syncs before, after;
} ap_moment;

/* A ring, for the storages that the same jobs of a micro-batch use. */
typedef struct ap_timeline_ring {
  ap_ring place;
  int64_t index;
  const struct ap_path_node *path;
  bool is_sent, is_received; /* by a transfer, which compute does not wait for until it must */
  int64_t event;             /* the first of one for each slot, which follow those transfers */
  const ap_body *awaited_in;
} ap_timeline_ring;

/* Bytes of a span that a collective uses. */
typedef struct ap_flight {
  ap_range bytes;
  int64_t end; /* 1 + the last moment of its bucket */
  bool writes;
} ap_flight;

/* The moments from the first use of a storage to its last. */
typedef struct ap_span {
  struct ap_span *owner; /* whose bytes it has: itself, unless it took over a dead input's */
  const ap_storage *storage;
  int64_t first, last;
  int64_t bytes, offset;     /* in the arena, or in a slot of its ring */
  ap_timeline_ring *ring;    /* NULL for none */
  struct ap_path_node *path; /* the looped bodies that use it */
  AP_VEC(ap_flight) flights;
} ap_span;

typedef struct ap_timeline_job {
  const ap_body *body;
  int64_t micro_batch;
} ap_timeline_job;

typedef struct ap_timeline {
  AP_VEC(const ap_mesh *) meshes;
  ap_arena arena; /* of all that follows */
  AP_VEC(ap_timeline_job) jobs;
  AP_VEC(ap_body *) bodies;
  AP_VEC(ap_moment) moments;
  int64_t loop_first, loop_last; /* the moments of the looped bodies, which lie together */
  ap_span **spans;               /* by storage; NULL if not held */
  AP_VEC(ap_span *) used;
  ap_map paths;
  AP_VEC(ap_timeline_ring *) rings;
  ap_span all_rings; /* the pool, and then the fixed rings */
  int64_t pool_bytes, arena_bytes;
} ap_timeline;

/* NULL for the far side of a collective. */
static inline ap_span *ap_span_at(const ap_timeline *timeline, const ap_moment *moment, int use) {
  return timeline->spans[moment->action->uses[use].storage->id];
}

typedef AP_VEC(ap_timeline) ap_timelines;

/* One timeline for each kind of rank, with only its meshes filled in. */
AP_NODISCARD ap_status ap_list_rank_kinds(ap_schedule *schedule, ap_timelines *out_timelines);

/* Fills the jobs, the moments and the spans, but for their offsets. */
AP_NODISCARD ap_status ap_build_timeline(ap_schedule *schedule, ap_timeline *timeline);

/* Gives each owner its path. */
AP_NODISCARD ap_status ap_trace_paths(ap_schedule *schedule, ap_timeline *timeline);
/* Whether the last body on the span's path is the last to use it in every micro-batch. */
bool ap_always_ends_alike(const ap_schedule *schedule, const ap_timeline *timeline,
                          const ap_span *span);
/* Keeps what micro-batches share through the loop, and gives rings to what several hold at once. */
AP_NODISCARD ap_status ap_assign_rings(ap_schedule *schedule, ap_timeline *timeline);

/* Gives collectives a stream of their own, with the events that keep that safe. */
AP_NODISCARD ap_status ap_assign_streams(ap_schedule *schedule, ap_timeline *timeline);
/* Fills the offsets and the arena's size. */
AP_NODISCARD ap_status ap_place_buffers(ap_schedule *schedule, ap_timeline *timeline);

#endif
