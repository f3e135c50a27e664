/* The single steps that change a tensor's layout, and what each costs.
 *
 * A step is determined by its two types, so the compiler, the verifier and the runtime agree on
 * its group and its traffic without storing either. */
#ifndef AP_BASE_RESHARD_STEP_H
#define AP_BASE_RESHARD_STEP_H

#include "base/layout.h"

/* The collectives come first, in the order of the report. Plans store their numbers. */
typedef enum ap_step_kind {
  AP_STEP_ALL_REDUCE = 0,     /* the group's axes stop being pending */
  AP_STEP_ALL_GATHER = 1,     /* they leave the ends of the dims that they split */
  AP_STEP_REDUCE_SCATTER = 2, /* they stop being pending, and join the ends of dims */
  AP_STEP_ALL_TO_ALL = 3,     /* they leave the ends of some dims and join the ends of others */
  AP_STEP_BROADCAST = 4,      /* the source's mesh is one slice of the target's, across the group */
  AP_STEP_EXCHANGE = 5,       /* sends and receives; addends that arrive are reduced in order */
  AP_STEP_LOCAL_SLICE,        /* each rank keeps a part of its block */
  AP_STEP_LOCAL_PAD,          /* axes become pending: each rank fills in the reduction's identity */
  AP_STEP_RELABEL,            /* each rank already holds its new block */
} ap_step_kind;

enum { AP_NUM_COLLECTIVES = AP_STEP_EXCHANGE + 1, AP_NUM_STEP_KINDS = AP_STEP_RELABEL + 1 };

/* A named collective runs among the ranks of the target's mesh that differ only on `group`, ordered
 * by ap_mesh_index(). All members of a group move equal counts, which may be 0. */
typedef struct ap_step {
  ap_step_kind kind;
  ap_axes group; /* for an exchange, the axes of the source's mesh that it reduces */
  int64_t root;  /* of a broadcast, as an index in the group */
} ap_step;

/* As in the report: "all_reduce", ..., "exchange". */
const char *ap_step_name(ap_step_kind kind);

/* Whether one step of this kind turns `from` into `to`, two laid-out types of one shape and dtype.
 *
 * An exchange takes any pair, provided that axes pending in `to` are pending in `from` on the same
 * mesh. Such an axis stays pending: data moves only between ranks that agree on it. */
bool ap_step_match(ap_step_kind kind, const ap_type *from, const ap_type *to, ap_step *out_step);

/* The best kind that matches: a local step, then a named collective, then an exchange. */
bool ap_step_classify(const ap_type *from, const ap_type *to, ap_step *out_step);

/* Exactly what `rank` receives, by the rules of the report. INT64_MAX if that overflows. */
int64_t ap_step_received_bytes(const ap_step *step, const ap_type *from, const ap_type *to,
                               int64_t rank);

#endif
