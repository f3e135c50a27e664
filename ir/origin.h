/* Where an op belongs in the step. These are attributes, so stock CSE respects them, and the
 * builder hands them from an op to whatever replaces it. */
#ifndef AP_IR_ORIGIN_H
#define AP_IR_ORIGIN_H

#include "ir/mlir.h"

/* In the order of a step. */
typedef enum ap_role {
  AP_ROLE_PROLOGUE, /* once, before any micro-batch */
  AP_ROLE_FORWARD,
  AP_ROLE_BACKWARD,
  AP_ROLE_WEIGHT_GRAD, /* the part of the backward pass that a schedule may put off */
  AP_ROLE_OPTIMIZER,   /* once, after every micro-batch */
  AP_NUM_ROLES,
} ap_role;

/* Whether the ops of that role run once a step, and not for each micro-batch and chunk. */
static inline bool ap_runs_once(int64_t role) {
  return role == AP_ROLE_PROLOGUE || role == AP_ROLE_OPTIMIZER;
}

enum { AP_ORIGIN_PARTS = 5 };

/* Each is null where the op has none. Compares as bytes. */
typedef struct ap_origin {
  MlirAttribute role;
  MlirAttribute chunk;   /* its part of a pipeline */
  MlirAttribute scope;   /* the module that it came from */
  MlirAttribute segment; /* the recomputed scope whose backward pass it is in */
  MlirAttribute micro;   /* which size of micro-batch it is for */
} ap_origin;

ap_origin ap_origin_of(MlirOperation op);
void ap_set_origin(MlirOperation op, const ap_origin *origin);
/* Returns how many of the AP_ORIGIN_PARTS it has stored. */
int ap_origin_attributes(MlirContext context, const ap_origin *origin,
                         MlirNamedAttribute *out_attributes);
AP_NODISCARD ap_status ap_check_origin(MlirOperation op, ap_error *err);

/* An op without a role belongs to the forward pass. */
ap_role ap_role_of(MlirOperation op);
MlirAttribute ap_role_attr(MlirContext context, ap_role role);
void ap_set_role(MlirOperation op, ap_role role);

/* The scope up to its first number, as "model.layers.3" of "model.layers.3.mlp"; or all of it. */
MlirStringRef ap_layer_of(MlirOperation op);

/* The ops that run together, for one micro-batch. Has no padding. */
typedef struct ap_job_key {
  int64_t role, chunk; /* the chunk is 0 in the prologue and the optimizer */
  int64_t micro;       /* -1 for ops that run once a step */
  int64_t is_inbound;  /* the transfer that brings the job its inputs from other meshes */
} ap_job_key;

#define AP_INBOUND "ap.inbound"

ap_job_key ap_job_of(MlirOperation op);
bool ap_is_in_job(MlirOperation op, const ap_job_key *job);
/* Orders the jobs as one micro-batch passes through them. */
int ap_compare_jobs(const ap_job_key *a, const ap_job_key *b);

#endif
