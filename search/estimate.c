/* A guess at a strategy's step, from the model's forward ops and the same costs that plans are
 * played with. Equal layers are priced once. It only decides what gets compiled: no figure of it is
 * shown. */
#include <math.h>

#include "base/checked.h"
#include "search/strategy.h"

/* The bytes that other kernels move in each pass, for each byte that goes in or out of a product.
 */
static const double FORWARD_KERNELS = 1, BACKWARD_KERNELS = 1.6;
/* The part of tensor parallelism's time that pieces and weight gradients leave exposed on a GPU. */
static const double EXPOSED = 0.6;
/* A layer's last product is not needed again. */
static const double REPEATED = 0.8;
/* Cuts fall between blocks, so the longest chunk is over the mean by about this part of a layer. */
static const double UNEVENNESS = 0.4;
/* The part of ZeRO's time that the activations' collectives wait for, since they share a stream. */
static const double QUEUED = 0.3;
/* What weight gradients that are put off hold, as a part of the saved activations. */
static const double PUT_OFF = 0.4;
/* The loss is computed in chunks, beyond about this. */
static const double MOST_LOGIT_BYTES = 1e9;

/* The roles whose axes divide a tensor or an op, by bit; and these. */
enum {
  BY_MICRO_BATCH = 1 << AP_NUM_AXIS_ROLES,
  BY_SEQUENCE = BY_MICRO_BATCH << 1,
  NUM_SHARES = BY_SEQUENCE << 1
};

typedef struct op_kind {
  const ap_model_op *node;
  double count, in_layers;
  unsigned share, shares[AP_MAX_TENSORS];
} op_kind;

struct ap_model_totals {
  AP_VEC(op_kind *) ops;
  /* Bytes by share. */
  double saved[NUM_SHARES], layer_saved[NUM_SHARES], cheap[NUM_SHARES], largest[NUM_SHARES];
  double logits[NUM_SHARES], crossing[NUM_SHARES], params[NUM_SHARES], frozen[NUM_SHARES];
  double largest_weight[NUM_SHARES];
};

static unsigned share_of(const ap_splits *splits, const ap_model_value *value) {
  unsigned share = ap_split_dim(splits, value) >= 0 ? 1 << AP_TENSOR : 0;
  for (int dim = 0; dim < value->type->rank; dim++) {
    if (value->dims[dim] && value->dims[dim]->is_batch)
      share |= 1 << AP_DATA | 1 << AP_EXPERT | 1 << AP_CONTEXT | BY_MICRO_BATCH;
    if (value->dims[dim] && value->dims[dim]->is_experts)
      share |= 1 << AP_EXPERT;
  }
  return share;
}

/* A batch of one row has no family, so there any value that follows from an input has its tokens.
 */
static unsigned activation_share(const ap_model *m, const ap_splits *splits,
                                 const ap_model_value *value) {
  unsigned share = share_of(splits, value);
  if (m->rows == 1 && !value->is_weight)
    share |= 1 << AP_CONTEXT | BY_MICRO_BATCH;
  return share & BY_MICRO_BATCH && !(share & 1 << AP_TENSOR) ? share | BY_SEQUENCE : share;
}

static ap_status count_op(const ap_model *m, const ap_splits *splits, const ap_model_op *node,
                          ap_map *kinds, ap_model_totals *c) {
  ap_program *program = m->program;
  struct {
    const void *signature;
    double backward_factor;
    unsigned shares[AP_MAX_TENSORS];
  } key = {(const void *)node->op.tensors, node->backward_factor, {0}};
  unsigned share = 0;
  for (int i = 0; i < node->op.num_operands + node->op.num_results; i++)
    share |= key.shares[i] = activation_share(m, splits, node->values[i]);
  bool is_new;
  op_kind *kind = ap_map_insert(kinds, &program->arena, &key, sizeof key, sizeof *kind, &is_new);
  if (!kind || (is_new && !AP_PUSH(&program->arena, &c->ops, kind)))
    return ap_out_of_memory(&program->error);
  kind->node = node;
  kind->share = share & ~BY_SEQUENCE;
  memcpy(kind->shares, key.shares, sizeof kind->shares);
  kind->count++;
  kind->in_layers += node->layer >= 0;
  return AP_OK;
}

static void count_value(const ap_model *m, const ap_splits *splits, const ap_model_value *value,
                        ap_model_totals *c) {
  unsigned share = activation_share(m, splits, value);
  double bytes = ap_value_bytes(value);
  if (value->is_weight && !value->op) {
    (value->has_gradient ? c->params : c->frozen)[share] += bytes;
    c->largest_weight[share] = fmax(c->largest_weight[share], bytes);
  }
  if (value->is_weight || value->viewed != value || !value->op)
    return;
  bool is_in_layer = value->op->layer >= 0;
  if (is_in_layer && value->enters_layer)
    c->crossing[share] = fmax(c->crossing[share], bytes);
  if (!is_in_layer && m->layers.count > 0 && value->op->op.def->flops) {
    c->logits[share] = fmax(c->logits[share], bytes);
    return;
  }
  c->largest[share] = fmax(c->largest[share], bytes);
  c->saved[share] += value->is_saved ? bytes : 0;
  c->layer_saved[share] += value->is_saved && is_in_layer && !value->enters_layer ? bytes : 0;
  c->cheap[share] += value->is_saved && value->is_cheap ? bytes : 0;
}

ap_status ap_count_totals(const ap_model *m, const ap_splits *splits,
                          const ap_model_totals **out_totals) {
  ap_model_totals *c;
  ap_map kinds = {0};
  AP_TRY_NEW(&m->program->arena, c, 1, &m->program->error);
  for (int64_t i = 0; i < m->ops.count; i++)
    if (m->ops.items[i]->op.def->flops)
      AP_TRY(count_op(m, splits, m->ops.items[i], &kinds, c));
  for (int64_t i = 0; i < m->values.count; i++)
    count_value(m, splits, m->values.items[i], c);
  *out_totals = c;
  return AP_OK;
}

/* The part that a rank has at once. */
static double part_of(const ap_model *m, const ap_strategy *s, unsigned share) {
  const int64_t *degrees = s->grid->degrees;
  double part = 1;
  if (share & 1 << AP_DATA) {
    int64_t pieces = m->options->independent ? 1 : s->micro_batches;
    part = (double)ap_ceil_div(ap_ceil_div(m->rows, ap_batch_parts(s->grid)), pieces) /
           (double)m->rows;
  } else if (share & 1 << AP_EXPERT) {
    part = (double)ap_ceil_div(m->experts, degrees[AP_EXPERT]) / (double)ap_max(m->experts, 1);
  }
  part /= share & 1 << AP_CONTEXT ? (double)degrees[AP_CONTEXT] : 1;
  bool is_split = share & 1 << AP_TENSOR || (share & BY_SEQUENCE && s->splits_sequence);
  return is_split ? part / (double)degrees[AP_TENSOR] : part;
}

static double total_of(const ap_model *m, const ap_strategy *s, const double *bytes) {
  double total = 0;
  for (unsigned share = 0; share < NUM_SHARES; share++)
    total += bytes[share] > 0 ? bytes[share] * part_of(m, s, share) : 0;
  return total;
}

static double gather_seconds(const ap_model *m, ap_step_kind kind, ap_spread spread, double whole) {
  return ap_collective_time(m->cluster, kind, spread, whole - whole / (double)spread.members);
}

/* The keys of attention and the rows of experts, in both passes. */
static double own_traffic(const ap_model *m, const ap_strategy *s, const op_kind *kind) {
  const ap_model_op *node = kind->node;
  const ap_spread *spreads = s->grid->spreads;
  double first = ap_value_bytes(node->values[0]) * part_of(m, s, kind->shares[0]);
  if (node->op.def->picks_matrix) {
    double result = ap_value_bytes(node->values[3]) * part_of(m, s, kind->shares[3]);
    return 2 * gather_seconds(m, AP_STEP_ALL_TO_ALL, spreads[AP_EXPERT], fmin(first, result));
  }
  if (!node->op.def->attends)
    return 0;
  double keys = ap_value_bytes(node->values[1]) * part_of(m, s, kind->shares[1]);
  return fmin(6 * gather_seconds(m, AP_STEP_ALL_GATHER, spreads[AP_CONTEXT],
                                 keys * (double)spreads[AP_CONTEXT].members),
              4 * (gather_seconds(m, AP_STEP_ALL_TO_ALL, spreads[AP_CONTEXT], first) +
                   gather_seconds(m, AP_STEP_ALL_TO_ALL, spreads[AP_CONTEXT], keys)));
}

static void add_kind(const ap_model *m, const ap_strategy *s, const op_kind *kind,
                     ap_pass_cost *p) {
  const ap_model_op *node = kind->node;
  ap_work work = node->work, kernels = {.kind = AP_WORK_KERNEL};
  work.flops *= part_of(m, s, kind->share);
  work.bytes = 0;
  for (int i = 0; i < node->op.num_operands + node->op.num_results; i++) {
    double bytes = ap_value_bytes(node->values[i]);
    work.bytes += bytes * part_of(m, s, kind->shares[i] & ~BY_SEQUENCE);
    kernels.bytes += node->values[i]->is_weight ? 0 : bytes * part_of(m, s, kind->shares[i]);
  }
  double own = ap_work_seconds(m->cluster, work), others = ap_work_seconds(m->cluster, kernels);
  double forward = own + FORWARD_KERNELS * others;
  /* Attention computes its scores again. */
  double backward = own * node->backward_factor * (node->op.def->attends ? 1.25 : 1) +
                    (node->backward_factor > 0 ? BACKWARD_KERNELS * others : 0);
  p->forward += kind->count * forward;
  p->backward += kind->count * backward;
  p->layer_forward += kind->in_layers * forward;
  p->cheap_forward += kind->count * FORWARD_KERNELS * others / 2;
  p->traffic += kind->count * own_traffic(m, s, kind);
  p->longest = fmax(p->longest, forward + backward);
}

ap_pass_cost ap_estimate_pass(const ap_model *m, const ap_strategy *s) {
  const ap_model_totals *c = s->grid->totals;
  const ap_splits *splits = s->grid->splits;
  ap_pass_cost p = {.saved_bytes = total_of(m, s, c->saved),
                    .layer_bytes = total_of(m, s, c->layer_saved),
                    .cheap_bytes = total_of(m, s, c->cheap),
                    .largest_bytes = fmax(total_of(m, s, c->largest),
                                          fmin(total_of(m, s, c->logits), MOST_LOGIT_BYTES)),
                    .crossing_bytes = total_of(m, s, c->crossing)};
  for (int64_t i = 0; i < c->ops.count; i++)
    add_kind(m, s, c->ops.items[i], &p);
  if (splits->collectives > 0) {
    double count = (double)splits->collectives;
    double each = splits->traffic_bytes / count *
                  part_of(m, s, (m->rows > 0 ? 1 << AP_DATA : 0) | 1 << AP_CONTEXT);
    p.traffic += count * (m->options->target == AP_TARGET_CUDA ? EXPOSED : 1) * 2 *
                 gather_seconds(m, AP_STEP_ALL_GATHER, s->grid->spreads[AP_TENSOR], each);
  }
  return p;
}

/* A rank's weights before ZeRO, in f32, and what moving them among their copies takes. */
typedef struct weights {
  double params, frozen, largest;
  double split_params, split_frozen;
  double reduce_seconds, gather_seconds;
} weights;

static weights weigh(const ap_model *m, const ap_strategy *s) {
  const ap_model_totals *c = s->grid->totals;
  double stages = (double)s->grid->degrees[AP_PIPELINE];
  double calls = fmax((double)m->layers.count / stages, 1), narrowing = m->options->amp ? 0.5 : 1;
  weights w = {0};
  for (unsigned share = 0; share < BY_MICRO_BATCH; share++) {
    if (c->params[share] + c->frozen[share] == 0)
      continue;
    ap_spread copies = share & 1 << AP_EXPERT ? s->grid->expert_copies : s->grid->copies;
    double part = part_of(m, s, share), members = (double)copies.members;
    double params = c->params[share] * part / stages, frozen = c->frozen[share] * part / stages;
    w.params += params;
    w.frozen += frozen;
    w.split_params += params / members;
    w.split_frozen += frozen / members;
    w.largest = fmax(w.largest, c->largest_weight[share] * part);
    w.reduce_seconds += calls * gather_seconds(m, AP_STEP_REDUCE_SCATTER, copies, params / calls);
    w.gather_seconds +=
        calls * gather_seconds(m, AP_STEP_ALL_GATHER, copies,
                               narrowing * (params + (s->zero == 3 ? frozen : 0)) / calls);
  }
  return w;
}

/* For each byte of a parameter. */
static double optimizer_state(const ap_option_values *o) {
  return o->optimizer == AP_OPTIMIZER_SGD    ? o->momentum > 0
         : o->optimizer <= AP_OPTIMIZER_NONE ? 0
                                             : 2;
}

/* Of the first stage, in whole micro-batches through all stages. */
static double held_micro_batches(const ap_strategy *s) {
  double stages = (double)s->grid->degrees[AP_PIPELINE], all = (double)s->micro_batches;
  double chunks = (double)s->chunks;
  double in_flight = s->schedule && strcmp(s->schedule, "fthenb") == 0 ? all
                     : chunks > 1 && !ap_is_v_schedule(s->schedule) ? stages + (stages - 1) / chunks
                                                                    : stages;
  return fmin(in_flight, all) / stages;
}

static ap_cost estimate_memory(const ap_model *m, const ap_strategy *s, const ap_pass_cost *p,
                               const weights *w) {
  const ap_option_values *o = m->options;
  double stages = (double)s->grid->degrees[AP_PIPELINE], layers = fmax((double)m->layers.count, 1);
  bool splits_params = s->zero == 3 || (s->zero > 0 && o->amp);
  bool splits_gradients = s->zero >= 2 || (s->zero == 1 && s->micro_batches == 1);
  double state = (splits_params ? w->split_params : w->params) +
                 (s->zero == 3 ? w->split_frozen : w->frozen) +
                 optimizer_state(o) * (s->zero > 0 ? w->split_params : w->params);
  state += splits_gradients ? w->split_params : w->params;
  double all = w->params + w->frozen, layer = fmax(all * stages / layers, w->largest);
  bool has_copy = s->zero == 3 ? s->keeps_gathered : o->amp;
  state += has_copy ? all * (o->amp ? 0.5 : 1) : 0;
  /* The first stage has the embedding too. */
  state += stages > 1 ? w->largest : 0;
  double passing = (splits_gradients ? 2 * layer : 0) + (s->zero == 3 ? layer : 0);

  double freed =
      s->recompute < 0 ? p->cheap_bytes : p->layer_bytes * (double)s->recompute / AP_RECOMPUTE_ALL;
  double activations = (p->saved_bytes - freed) * held_micro_batches(s) + 3 * p->largest_bytes +
                       (s->recompute > 0 ? p->layer_bytes / layers : 0);
  if (ap_splits_backward(s->schedule))
    activations += PUT_OFF * p->saved_bytes * held_micro_batches(s);
  if (s->keeps_gathered && s->splits_sequence)
    activations += 2 * layers * p->crossing_bytes * (double)s->grid->degrees[AP_TENSOR] *
                   held_micro_batches(s);
  return (ap_cost){.bytes = state + passing + activations};
}

/* As a multiple of one stage's time for a micro-batch. */
static double bubble_of(const ap_strategy *s) {
  double stages = (double)s->grid->degrees[AP_PIPELINE], count = (double)s->micro_batches;
  double chunks = (double)s->chunks;
  double filling = ap_is_v_schedule(s->schedule)     ? 1.0 / 6
                   : ap_splits_backward(s->schedule) ? 0.4
                                                     : 1 / chunks;
  /* However the jobs are ordered, one micro-batch passes through every stage and back. */
  double shortest = ap_splits_backward(s->schedule) ? 2 * stages / 3 : stages;
  return fmax((stages - 1) * filling, shortest + (count - 1) / chunks - count);
}

ap_cost ap_estimate(const ap_model *m, const ap_strategy *s, const ap_pass_cost *p) {
  const ap_cluster *cluster = m->cluster;
  weights w = weigh(m, s);
  ap_cost cost = estimate_memory(m, s, p, &w);
  double stages = (double)s->grid->degrees[AP_PIPELINE], count = (double)s->micro_batches;
  double repeated = s->recompute < 0 ? 0 : (double)s->recompute / AP_RECOMPUTE_ALL;
  double again = s->recompute < 0 ? p->cheap_forward : repeated * REPEATED * p->layer_forward;
  double regathering = s->splits_sequence && !s->keeps_gathered ? 0.15 : 0;
  double each =
      (p->forward + p->backward + again + p->traffic * (1 + repeated / 2 + regathering)) / stages;
  if (stages > 1) {
    double layer = m->layers.count > 1 ? each * stages / (double)m->layers.count : p->longest;
    each += (double)s->chunks * UNEVENNESS * layer;
    bool is_far = s->grid->spreads[AP_PIPELINE].on_node < s->grid->spreads[AP_PIPELINE].members;
    each += (double)s->chunks * ap_messages_time(cluster, is_far ? 0 : p->crossing_bytes,
                                                 is_far ? p->crossing_bytes : 0);
  }

  /* What ZeRO moves for each micro-batch runs beside compute; what a step moves once mostly cannot.
   */
  bool is_reduced_each_time = s->zero >= 2 || s->micro_batches == 1;
  double reducing = w.reduce_seconds * (s->zero == 0 ? 2 : 1);
  double beside = (is_reduced_each_time ? reducing : 0) +
                  (s->zero == 3 ? w.gather_seconds * (s->keeps_gathered ? 1 : 2) : 0);
  double once = (is_reduced_each_time ? 0 : reducing) + (s->zero % 3 ? w.gather_seconds : 0);
  each +=
      s->zero >= 2 && s->micro_batches > 1
          ? ap_work_seconds(cluster, (ap_work){.kind = AP_WORK_KERNEL, .bytes = 3 * w.split_params})
          : 0;
  each = m->options->target == AP_TARGET_CUDA
             ? fmax(each, beside) + cluster->contention * fmin(each, beside) +
                   (p->traffic > 0 ? QUEUED * beside : 0) +
                   beside / fmax((double)m->layers.count / stages, 2)
             : each + beside;
  double updated = s->zero > 0 ? w.split_params : w.params;
  ap_work update = {.kind = AP_WORK_KERNEL,
                    .bytes = updated * (4 + 2 * optimizer_state(m->options))};
  cost.seconds = each * (count + bubble_of(s)) + once + ap_work_seconds(cluster, update);
  return cost;
}
