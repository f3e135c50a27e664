/* Runs small programs of growing size on all ranks at once, with each instruction timed. A program
 * gives a point on the curve of each kind of work that it has. Growth stops once a step takes long
 * enough, so a CPU and a GPU both cover the sizes that matter to them. */
#include "tools/autopar/probe.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "autopar/compiler.h"
#include "base/checked.h"
#include "passes/work.h"
#include "runtime/host/machine.h"
#include "runtime/io/file.h"
#include "runtime/session/session.h"
#include "timing/pricing.h"
#include "tools/autopar/clashes.h"
#include "tools/autopar/launch.h"
#include "tools/autopar/probe_program.h"

/* At the last size of a layer, each sample is a run of steps, since a core's speed comes and goes.
 */
enum { NUM_SAMPLES = 7, LONG_STEP_MICROSECONDS = 30000, LONG_SAMPLE_MICROSECONDS = 250000 };

typedef struct prober {
  const command *command;
  ap_error *err;
  int64_t ranks;
  bool knows_nodes;
  ap_cluster cluster;
} prober;

/* Of one kind of work in a step. */
typedef struct reading {
  double amount, squares, seconds[NUM_SAMPLES];
} reading;

typedef struct experiment {
  probe_writer *write;
  ap_precision precision;
  int rung;
  reading readings[AP_NUM_WORK_KINDS];
  bool is_long;
} experiment;

static ap_status find_nodes(prober *p, ap_session *session) {
  uint64_t *machines;
  AP_TRY_NEW(&session->arena, machines, p->ranks, p->err);
  for (int64_t i = 0; i < session->num_ranks; i++)
    machines[session->first_rank + i] = ap_machine_identity();
  AP_TRY(session->launcher ? ap_session_share(session, machines, sizeof *machines, p->err) : AP_OK);
  int64_t near = 1;
  while (near < p->ranks && machines[near] == machines[0])
    near++;
  for (int64_t rank = 0; rank < p->ranks; rank++)
    if (p->ranks % near != 0 || machines[rank] != machines[rank - rank % near])
      return ap_fail(p->err, AP_INVALID,
                     "the first node has %" PRId64 " ranks, and every node needs as many in a row",
                     near);
  p->knows_nodes = true;
  p->cluster.ranks_per_node = (double)near;
  ap_device *device = session->members->device;
  int64_t bytes = ap_machine_memory_bytes() / near;
  AP_TRY(device->table->gpu ? device->table->gpu->total_bytes(device, p->err, &bytes) : AP_OK);
  p->cluster.memory_bytes = (double)bytes;
  p->cluster.reserved_bytes = fmin(p->cluster.reserved_bytes, p->cluster.memory_bytes / 2);
  return AP_OK;
}

static double amount_of(ap_work work) {
  return work.kind == AP_WORK_PRODUCT || work.kind == AP_WORK_ATTENTION ? work.flops : work.bytes;
}

/* Ranks wait for each other in a real step, so the slowest counts. */
static ap_status add_step(const prober *p, ap_session *session, const ap_price *prices, int sample,
                          double share, experiment *e) {
  double loss, slowest[AP_NUM_WORK_KINDS] = {0};
  AP_TRY(ap_session_step(session, 0, p->err, &loss));
  for (const ap_executor *rank = session->ranks; rank < session->ranks + session->num_ranks;
       rank++) {
    const ap_plan_program *program = rank->program;
    const double *time = rank->times;
    double own[AP_NUM_WORK_KINDS] = {0};
    for (const ap_job *job = program->jobs; job < program->jobs + program->num_jobs; job++)
      for (int64_t i = job->first; i < job->first + job->count; i++, time++)
        own[prices[i].work.kind] += amount_of(prices[i].work) > 0 ? time[1] - time[0] : 0;
    for (int kind = 0; kind < AP_NUM_WORK_KINDS; kind++)
      slowest[kind] = fmax(slowest[kind], own[kind]);
  }
  for (int kind = 0; kind < AP_NUM_WORK_KINDS; kind++) {
    int64_t nanoseconds;
    AP_TRY(ap_session_agree(session, (int64_t)(slowest[kind] * 1e9), p->err, &nanoseconds));
    e->readings[kind].seconds[sample] += share * 1e-9 * (double)nanoseconds;
  }
  return AP_OK;
}

/* The first step pays for page faults and for the libraries' first calls. */
static ap_status warm_up(const prober *p, ap_session *session, int64_t *out_microseconds) {
  double loss, least = INFINITY;
  for (int step = 0; step < 3; step++) {
    double start = ap_seconds_now();
    AP_TRY(ap_session_step(session, 0, p->err, &loss));
    least = fmin(least, ap_seconds_now() - start);
  }
  return ap_session_agree(session, (int64_t)(least * 1e6), p->err, out_microseconds);
}

static ap_status time_steps(prober *p, ap_session *session, experiment *e) {
  const ap_plan *plan = session->plan;
  ap_price *prices;
  AP_TRY(p->knows_nodes ? AP_OK : find_nodes(p, session));
  AP_TRY(ap_price_program(plan, session->ranks->program, &p->cluster, &session->arena, p->err,
                          &prices));
  for (int64_t i = 0; i < plan->num_tensors; i++) {
    ap_binding_role role = ap_tensor_binding(plan, i)->role;
    if (role == AP_BINDING_PARAM || role == AP_BINDING_INPUT)
      AP_TRY(ap_session_feed_seeded(session, i, p->err));
  }
  for (int64_t i = 0; i < session->ranks->program->num_instructions; i++) {
    double amount = amount_of(prices[i].work);
    e->readings[prices[i].work.kind].amount += amount;
    e->readings[prices[i].work.kind].squares += amount * amount;
  }
  int64_t microseconds;
  AP_TRY(ap_session_start_trace(session, p->err));
  AP_TRY(warm_up(p, session, &microseconds));
  e->is_long = microseconds >= LONG_STEP_MICROSECONDS;
  int64_t steps = e->is_long && e->write == probe_write_layer
                      ? ap_ceil_div(LONG_SAMPLE_MICROSECONDS, microseconds)
                      : 1;
  for (int64_t step = 0; step < NUM_SAMPLES * steps; step++)
    AP_TRY(add_step(p, session, prices, (int)(step / steps), 1 / (double)steps, e));
  return AP_OK;
}

static ap_status compile(const prober *p, const experiment *e, ap_options *options,
                         ap_plan **out_plan) {
  const char *target = ap_options_get(p->command->options, "target");
  AP_TRY(ap_options_set(options, "target", target ? target : "cpu", p->err));
  AP_TRY(e->write == probe_write_layer ? ap_options_set(options, "optimizer", "adamw", p->err)
                                       : AP_OK);
  AP_TRY(e->precision == AP_IN_BF16 ? ap_options_set(options, "amp", "bf16", p->err) : AP_OK);
  AP_TRY(e->precision == AP_IN_TF32 ? ap_options_set(options, "tf32", "true", p->err) : AP_OK);
  int64_t near = p->knows_nodes ? (int64_t)p->cluster.ranks_per_node : p->ranks;
  ap_text text = {0};
  ap_text_printf(&text,
                 "ap.mesh @m axes = [\"far\", \"near\"] shape = [%" PRId64 ", %" PRId64 "]\n",
                 p->ranks / near, near);
  e->write(&text, e->rung);
  ap_status status = text.failed
                         ? ap_out_of_memory(p->err)
                         : ap_compile(text.data, text.length, "<probe>", options, p->err, out_plan);
  ap_text_release(&text);
  return status;
}

static ap_status run_experiment(prober *p, experiment *e) {
  ap_options *options;
  ap_plan *plan = NULL;
  ap_session *session = NULL;
  AP_TRY(ap_options_create(p->err, &options));
  ap_status status = compile(p, e, options, &plan);
  ap_options_destroy(options);
  if (status == AP_OK)
    status =
        ap_session_open(plan, &(ap_session_config){.timeout_seconds = p->command->timeout_seconds},
                        p->err, &session);
  if (status == AP_OK)
    status = time_steps(p, session, e);
  status = launch_conclude(session, status, p->err);
  ap_session_close(session);
  ap_plan_destroy(plan);
  return status;
}

static int by_size(const void *left, const void *right) {
  double a = *(const double *)left, b = *(const double *)right;
  return (a > b) - (a < b);
}

static double median_seconds(reading *r) {
  qsort(r->seconds, NUM_SAMPLES, sizeof *r->seconds, by_size);
  return fmax(r->seconds[NUM_SAMPLES / 2], 1e-9);
}

/* The size is that of the instructions that have most of the work, each in that many parts. */
static void add_point(ap_curve *curve, reading *r, double parts) {
  double size = r->amount > 0 ? r->squares / r->amount / parts : 0;
  if (size < 1 || (curve->count > 0 && size < 1.5 * curve->points[curve->count - 1].size))
    return;
  curve->points[curve->count].size = size;
  curve->points[curve->count++].rate = fmax(r->amount / median_seconds(r), 1);
}

/* Small work beats large work only in a cache, where a real model's does not stay. */
static void level(ap_curve *curve) {
  for (int i = curve->count - 2; i >= 0; i--)
    curve->points[i].rate = fmin(curve->points[i].rate, curve->points[i + 1].rate);
}

static ap_status measure_arithmetic(prober *p, ap_precision precision) {
  ap_cluster *cluster = &p->cluster;
  ap_curve products = {0}, attention = {0}, kernels = {0};
  experiment e = {0};
  for (int rung = 0; rung < NUM_LAYER_RUNGS && !e.is_long; rung++) {
    e = (experiment){.write = probe_write_layer, .precision = precision, .rung = rung};
    AP_TRY(run_experiment(p, &e));
    add_point(&products, &e.readings[AP_WORK_PRODUCT], 1);
    add_point(&attention, &e.readings[AP_WORK_ATTENTION], 1);
    add_point(&kernels, &e.readings[AP_WORK_KERNEL], 1);
  }
  level(&products);
  level(&attention);
  cluster->products[precision] = products;
  cluster->attention[precision] = attention;
  cluster->kernels = precision == AP_IN_F32 ? kernels : cluster->kernels;
  ap_work one = {.kind = AP_WORK_PRODUCT, .precision = precision, .flops = 1};
  cluster->peak_flops[precision] = 1 / ap_least_seconds(cluster, one);
  return AP_OK;
}

/* Only a GPU is asked to hold the sizes of a gigabyte. */
static ap_status measure_memory(prober *p, bool is_gpu) {
  experiment e = {0};
  for (int rung = 0; rung < (is_gpu ? NUM_STREAM_RUNGS : 2) && !e.is_long; rung++) {
    e = (experiment){.write = probe_write_stream, .rung = rung};
    AP_TRY(run_experiment(p, &e));
    add_point(&p->cluster.kernels, &e.readings[AP_WORK_KERNEL], 1);
  }
  level(&p->cluster.kernels);
  return AP_OK;
}

/* A ring of that many members. */
static ap_status measure_ring(prober *p, probe_writer *write, double members, int num_rungs,
                              ap_curve *out_curve) {
  experiment e = {0};
  *out_curve = (ap_curve){0};
  for (int rung = 0; rung < num_rungs && !e.is_long; rung++) {
    e = (experiment){.write = write, .rung = rung};
    AP_TRY(run_experiment(p, &e));
    add_point(out_curve, &e.readings[AP_WORK_COLLECTIVE], 2 * (members - 1));
  }
  level(out_curve);
  return AP_OK;
}

static ap_status measure(prober *p) {
  ap_cluster *cluster = &p->cluster;
  bool is_gpu = p->command->options->values.target == AP_TARGET_CUDA;
  AP_TRY(measure_arithmetic(p, AP_IN_F32));
  AP_TRY(measure_arithmetic(p, AP_IN_BF16));
  cluster->products[AP_IN_TF32] = cluster->products[AP_IN_F32];
  cluster->attention[AP_IN_TF32] = cluster->attention[AP_IN_F32];
  cluster->peak_flops[AP_IN_TF32] = cluster->peak_flops[AP_IN_F32];
  AP_TRY(is_gpu ? measure_arithmetic(p, AP_IN_TF32) : AP_OK);
  AP_TRY(measure_memory(p, is_gpu));
  double near = cluster->ranks_per_node, nodes = (double)p->ranks / near;
  int num_rungs = NUM_SUM_RUNGS - (is_gpu ? 0 : 2);
  if (near > 1)
    AP_TRY(measure_ring(p, probe_write_near_sum, near, num_rungs, &cluster->link));
  if (nodes > 1) {
    ap_curve far;
    AP_TRY(measure_ring(p, probe_write_far_sum, nodes, num_rungs, &far));
    cluster->network_seconds = far.points->size / far.points->rate;
    cluster->network_bytes_per_second = far.points[far.count - 1].rate;
  }
  return AP_OK;
}

static ap_status write_cluster(const prober *p, ap_file_writer *writer) {
  char *text = ap_cluster_to_json(&p->cluster);
  if (!text) {
    ap_file_abandon(writer);
    return ap_out_of_memory(p->err);
  }
  ap_file_append(writer, text, strlen(text));
  free(text);
  AP_TRY(ap_file_commit(writer, true, p->err));
  bool lacks_link = p->cluster.ranks_per_node == 1;
  bool lacks_network = p->cluster.ranks_per_node == (double)p->ranks;
  if (lacks_link || lacks_network)
    fprintf(stderr,
            "note: these ranks cannot measure %s, so the file has the figures of '%s' there\n",
            !lacks_link     ? "a network"
            : lacks_network ? "a link or a network"
                            : "a link inside a node",
            p->cluster.name);
  return AP_OK;
}

ap_status probe_cluster(const command *c, ap_error *err) {
  ap_launcher launcher;
  AP_TRY(clashes_check_flags(c, err));
  AP_TRY(ap_launcher_detect(err, &launcher));
  const ap_mesh *mesh = c->options->values.mesh;
  prober p = {.command = c,
              .err = err,
              .ranks = c->ranks        ? c->ranks
                       : mesh          ? mesh->size
                       : launcher.name ? launcher.world_size
                                       : 1,
              .cluster = *ap_cluster_in(&c->options->values)};
  if (p.ranks > AP_MAX_RANKS)
    return ap_fail(err, AP_BAD_OPTION, "--ranks is over the limit of %d", AP_MAX_RANKS);
  if (launcher.rank > 0)
    return measure(&p);
  ap_file_writer writer;
  AP_TRY(ap_file_begin(c->plan_path, err, &writer));
  ap_status status = measure(&p);
  if (status == AP_OK)
    return write_cluster(&p, &writer);
  ap_file_abandon(&writer);
  return status;
}
