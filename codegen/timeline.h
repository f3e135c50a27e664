/* What the ranks of one kind do, in order, and where their buffers lie. Ranks are of one kind if
 * they belong to the same meshes. */
#ifndef AP_CODEGEN_TIMELINE_H
#define AP_CODEGEN_TIMELINE_H

#include "codegen/schedule.h"

enum { AP_NONE = -1 };

typedef struct ap_moment {
  const ap_action *action;
  ap_stream stream;
  int64_t waits_for; /* the moment of a collective that compute awaits first, or AP_NONE */
  bool syncs;        /* its stream first waits for the compute stream */
  int64_t event;     /* recorded after it, or AP_NONE */
} ap_moment;

/* The moments from a storage's first use to its last. */
typedef struct ap_span {
  bool is_used;
  int64_t first, last;
  int64_t owner; /* the storage whose bytes it has: itself, unless it took over a dead input's */
  int64_t bytes, offset;
} ap_span;

typedef struct ap_timeline {
  AP_VEC(const ap_mesh *) meshes;
  AP_VEC(ap_moment) moments;
  ap_span *spans; /* by storage */
  int64_t arena_bytes;
} ap_timeline;

typedef AP_VEC(ap_timeline) ap_timelines;

/* One timeline for each kind of rank, with only its meshes filled in. */
AP_NODISCARD ap_status ap_list_rank_kinds(ap_schedule *schedule, ap_timelines *out_timelines);
/* Whether its ranks hold the storage. */
bool ap_timeline_holds(const ap_timeline *timeline, const ap_storage *storage);

/* Fills the moments and the spans, but for their offsets. */
AP_NODISCARD ap_status ap_build_timeline(ap_schedule *schedule, ap_timeline *timeline);
/* Fills the offsets and the arena's size. */
AP_NODISCARD ap_status ap_place_buffers(ap_schedule *schedule, ap_timeline *timeline);

#endif
