#include "timing/pricing.h"

#include <math.h>

#include "base/map.h"
#include "runtime/device/convolution.h"
#include "runtime/plan/exchange.h"
#include "runtime/plan/forecast.h"
#include "runtime/plan/rounds.h"

typedef struct pricer {
  const ap_plan *plan;
  const ap_plan_program *program;
  const ap_cluster *cluster;
  ap_arena *arena;
  ap_error *err;
  ap_map spreads, exchanges, attentions; /* layers repeat, and each of these takes a while */
} pricer;

static const ap_type *type_at(const pricer *p, const ap_instruction *instruction, int operand) {
  return ap_operand_type(p->plan, p->program, instruction, operand);
}

static int64_t end_rank(const ap_mesh *mesh, bool is_last) {
  return ap_mesh_rank(mesh, is_last ? mesh->size - 1 : 0);
}

static double convolution_flops(const ap_library_call *call) {
  ap_convolution_call c;
  ap_error ignored;
  if (ap_convolution_read(call, &ignored, &c) != AP_OK || c.sums_nothing)
    return 0;
  return 2 * (double)ap_strided_elements(&call->tensors[c.tensors[AP_CONV_Y].buffer]) *
         (double)ap_strided_elements(&call->tensors[c.tensors[AP_CONV_W].buffer]) /
         (double)ap_max(c.tensors[AP_CONV_W].dims[0], 1);
}

/* Each expert has a product of its own. */
static void price_ragged(const pricer *p, const ap_instruction *product, int64_t rank,
                         ap_price *price) {
  const ap_instruction *round = ap_round_of(product);
  double experts = (double)ap_max(ap_round_experts(p->plan, round, rank).extent, 1);
  double rows = (double)ap_even_rows(p->plan, round, rank);
  double room = (double)ap_max(round->numbers.items[AP_ROUND_CAPACITY], 1);
  ap_work each = price->work;
  each.flops *= rows / experts;
  each.bytes *= fmin(rows / room, 1) / experts;
  price->work.flops *= rows;
  price->seconds = experts * ap_work_seconds(p->cluster, each);
}

static ap_status price_call(const pricer *p, const ap_instruction *instruction, ap_price *price) {
  int64_t rank = end_rank(type_at(p, instruction, 0)->layout.mesh, false);
  ap_library_call call;
  AP_TRY(ap_read_call(p->plan, p->program, instruction, rank, p->err, &call));
  price->work = (ap_work){.kind = AP_WORK_PRODUCT,
                          .precision = ap_precision_of(call.tensors->dtype, call.switches),
                          .flops = strcmp(instruction->name, AP_CONVOLUTION) == 0
                                       ? convolution_flops(&call)
                                       : (double)ap_matmul_flops(instruction->name, &call)};
  for (int i = 0; i < call.num_tensors; i++)
    price->work.bytes +=
        (double)(ap_strided_elements(&call.tensors[i]) * ap_dtype_bytes(call.tensors[i].dtype));
  price->seconds = ap_work_seconds(p->cluster, price->work);
  if (instruction->is_ragged)
    price_ragged(p, instruction, rank, price);
  return AP_OK;
}

/* Causal work is greatest on the last rank, unless blocks are short there. */
static ap_status price_attention(pricer *p, const ap_instruction *instruction, ap_price *price) {
  int64_t key[AP_TILES_NUMBERS + 1] = {[AP_TILES_NUMBERS] = (intptr_t)type_at(p, instruction, 0)};
  memcpy(key, instruction->tiles.items, AP_TILES_NUMBERS * sizeof *key);
  bool is_new;
  double *flops = ap_map_insert(&p->attentions, p->arena, key, sizeof key, sizeof *flops, &is_new);
  if (!flops)
    return ap_out_of_memory(p->err);
  const ap_type *queries = type_at(p, instruction, 0);
  for (int is_last = 0; is_new && is_last < 2; is_last++)
    *flops = fmax(*flops, (double)ap_attention_flops(p->plan, instruction,
                                                     end_rank(queries->layout.mesh, is_last)));
  price->work = (ap_work){AP_WORK_ATTENTION, ap_precision_of(queries->dtype, p->plan->switches),
                          *flops, (double)instruction->kernel_bytes};
  price->seconds = ap_work_seconds(p->cluster, price->work);
  return AP_OK;
}

static void price_kernel(const pricer *p, const ap_instruction *launch, ap_price *price) {
  price->work = (ap_work){.kind = AP_WORK_KERNEL, .bytes = (double)launch->kernel_bytes};
  if (launch->is_ragged) {
    const ap_instruction *round = ap_round_of(launch);
    int64_t rows = ap_even_rows(p->plan, round, end_rank(&p->plan->meshes[round->mesh], false));
    price->work.bytes *=
        fmin((double)rows / (double)ap_max(round->numbers.items[AP_ROUND_CAPACITY], 1), 1);
  }
  price->seconds = ap_work_seconds(p->cluster, price->work);
}

typedef struct arrivals {
  int64_t rank, node_size, element_bytes;
  double bytes[2]; /* from its node, and from others */
} arrivals;

static bool note_arrival(void *context, const ap_piece *piece) {
  arrivals *a = context;
  if (piece->peer != a->rank)
    a->bytes[piece->peer / a->node_size != a->rank / a->node_size] +=
        (double)(ap_box_elements(&piece->box) * a->element_bytes);
  return true;
}

static ap_status price_exchange(pricer *p, const ap_instruction *exchange, ap_price *price) {
  const ap_type *types[] = {type_at(p, exchange, 0), type_at(p, exchange, 1)};
  bool is_new;
  ap_price *known = ap_map_insert(&p->exchanges, p->arena, (const void *)types, sizeof types,
                                  sizeof *known, &is_new);
  if (!known)
    return ap_out_of_memory(p->err);
  for (int is_last = 0; is_new && is_last < 2; is_last++) {
    arrivals a = {.rank = end_rank(types[1]->layout.mesh, is_last),
                  .node_size = (int64_t)p->cluster->ranks_per_node,
                  .element_bytes = ap_dtype_bytes(types[0]->dtype)};
    ap_exchange_receives(types[0], types[1], a.rank, note_arrival, &a);
    known->work = (ap_work){.kind = AP_WORK_COLLECTIVE,
                            .bytes = fmax(known->work.bytes, a.bytes[0] + a.bytes[1])};
    known->seconds = fmax(known->seconds, ap_messages_time(p->cluster, a.bytes[0], a.bytes[1]));
  }
  *price = *known;
  return AP_OK;
}

static ap_status price_bucket(pricer *p, const ap_instruction *first, ap_price *prices) {
  const ap_mesh *mesh = type_at(p, first, 1)->layout.mesh;
  ap_step step = {0};
  double bytes = 0;
  for (int64_t i = 0, size = ap_bucket_size(first); i < size; i++) {
    const ap_type *from = type_at(p, first + i, 0), *to = type_at(p, first + i, 1);
    ap_collective_step(first + i, from, to, &step);
    int64_t rank = end_rank(mesh, step.kind == AP_STEP_BROADCAST && step.root == 0);
    bytes += (double)ap_received_by(p->plan, first + i, &step, from, to, rank);
    prices[i].work.kind = AP_WORK_COLLECTIVE;
  }
  uintptr_t key[] = {(uintptr_t)mesh, step.group};
  bool is_new;
  ap_spread *spread =
      ap_map_insert(&p->spreads, p->arena, key, sizeof key, sizeof *spread, &is_new);
  if (!spread)
    return ap_out_of_memory(p->err);
  if (is_new)
    *spread = ap_spread_of(p->cluster, mesh, step.group);
  prices->work.bytes = bytes;
  prices->seconds = ap_collective_time(p->cluster, step.kind, *spread, bytes);
  return AP_OK;
}

static ap_status price_instruction(pricer *p, const ap_instruction *instruction, ap_price *price) {
  if (ap_is_overflow(instruction))
    return AP_OK;
  if (instruction->opcode == AP_OP_COLLECTIVE && instruction->collective == AP_STEP_EXCHANGE)
    return price_exchange(p, instruction, price);
  if (instruction->opcode == AP_OP_COLLECTIVE)
    return instruction > p->program->instructions && instruction[-1].joins_next
               ? AP_OK
               : price_bucket(p, instruction, price);
  if (instruction->tiles.count > 0 && instruction->num_buffers > 0 &&
      ap_operand(p->program, instruction, 0)->type >= 0)
    return price_attention(p, instruction, price);
  if (instruction->opcode == AP_OP_CALL)
    return price_call(p, instruction, price);
  if (instruction->opcode == AP_OP_LAUNCH)
    price_kernel(p, instruction, price);
  return AP_OK;
}

ap_status ap_price_program(const ap_plan *plan, const ap_plan_program *program,
                           const ap_cluster *cluster, ap_arena *arena, ap_error *err,
                           ap_price **out_prices) {
  pricer p = {.plan = plan, .program = program, .cluster = cluster, .arena = arena, .err = err};
  AP_TRY_NEW(arena, *out_prices, program->num_instructions, err);
  for (int64_t i = 0; i < program->num_instructions; i++)
    AP_TRY(price_instruction(&p, &program->instructions[i], &(*out_prices)[i]));
  return AP_OK;
}
