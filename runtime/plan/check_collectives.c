/* Plays the programs' collectives against each other.
 *
 * A collective is taken as a barrier among all the programs that have either of its meshes, and
 * each program as issuing its collectives one at a time, whatever their streams. No transport waits
 * more than that, so a plan that gets to its end here cannot deadlock. Equal types imply equal
 * groups, counts and element types, and a receive for every send. A bucket of exchanges is played
 * as its members, and the messages between two programs must be bucketed alike at both ends: NCCL
 * may spread a group's messages over its channels by what else the group holds. Other buckets must
 * be the same for all.
 *
 * Collectives within one program cannot disagree, so only those between programs are played. */
#include <inttypes.h>

#include "base/map.h"
#include "runtime/plan/check.h"
#include "runtime/plan/rounds.h"

typedef struct player {
  ap_step_cursor cursor;
  int64_t *next_shared; /* by instruction: the first from it on that involves another program */
  const ap_instruction *next; /* the collective it waits in; NULL once it is done */
  const ap_type *sides[2];
  bool queued, suspected;
} player;

typedef AP_VEC(player *) player_list;

typedef struct game {
  const ap_plan *plan;
  player *players;
  player_list *by_mesh;
  player **queue;
  int64_t num_queued;
  ap_meeting_visitor *visit;
  void *context;
  ap_attendee *attendees;
  ap_arena *arena;
  ap_map last_buckets; /* by two programs: the buckets of their latest exchange */
} game;

static const player_list *players_of(const game *g, const ap_type *type) {
  return &g->by_mesh[type->layout.mesh - g->plan->meshes];
}

static bool is_shared(const game *g, const player *p, const ap_instruction *instruction) {
  for (int side = 0; instruction->opcode == AP_OP_COLLECTIVE && side < 2; side++) {
    const player_list *involved =
        players_of(g, ap_operand_type(g->plan, p->cursor.program, instruction, side));
    if (involved->count != 1 || involved->items[0] != p)
      return true;
  }
  return false;
}

static ap_status find_shared(const game *g, player *p, ap_arena *scratch, ap_error *err) {
  const ap_plan_program *program = p->cursor.program;
  int64_t end = program->num_instructions;
  AP_TRY_NEW(scratch, p->next_shared, end + 1, err);
  p->next_shared[end] = end;
  for (int64_t i = end - 1; i >= 0; i--)
    p->next_shared[i] = is_shared(g, p, &program->instructions[i]) ? i : p->next_shared[i + 1];
  return AP_OK;
}

static void advance(game *g, player *p) {
  ap_step_cursor *cursor = &p->cursor;
  for (; cursor->job < cursor->program->num_jobs; cursor->job++, cursor->done = 0) {
    const ap_job *job = &cursor->program->jobs[cursor->job];
    cursor->done = p->next_shared[job->first + cursor->done] - job->first;
    if (cursor->done < job->count)
      break;
  }
  p->next = ap_next_instruction(cursor);
  if (!p->next)
    return;
  for (int side = 0; side < 2; side++)
    p->sides[side] = ap_operand_type(g->plan, cursor->program, p->next, side);
  if (!p->queued)
    g->queue[g->num_queued++] = p;
  p->queued = true;
}

static bool move_same_rows(const ap_instruction *a, const ap_instruction *b) {
  if (!a->is_ragged || !b->is_ragged)
    return a->is_ragged == b->is_ragged;
  const ap_instruction *one = ap_round_of(a), *other = ap_round_of(b);
  return a->returns == b->returns && one->cuts->size == other->cuts->size &&
         one->cuts->axes == other->cuts->axes &&
         memcmp(one->numbers.items, other->numbers.items, AP_ROUND_NUMBERS * sizeof(int64_t)) == 0;
}

static bool at_same_collective(const player *a, const player *b) {
  return a->next && a->next->collective == b->next->collective &&
         move_same_rows(a->next, b->next) &&
         (a->next->collective == AP_STEP_EXCHANGE || a->next->joins_next == b->next->joins_next) &&
         ap_type_equal(a->sides[0], b->sides[0]) && ap_type_equal(a->sides[1], b->sides[1]);
}

/* A player that `p` needs, and that is not at the same collective. */
static player *find_absent(const game *g, const player *p) {
  for (int side = 0; side < 2; side++) {
    const player_list *needed = players_of(g, p->sides[side]);
    for (int64_t i = 0; i < needed->count; i++) {
      player *other = needed->items[i];
      if (other != p && !at_same_collective(other, p))
        return other;
    }
  }
  return NULL;
}

/* One run of a bucket. */
typedef struct bucket_run {
  int64_t job;
  const ap_instruction *first;
} bucket_run;

static bucket_run bucket_of(const player *p) {
  const ap_instruction *first = p->next;
  while (first > p->cursor.program->instructions && first[-1].joins_next)
    first--;
  return (bucket_run){p->cursor.job, first};
}

static ap_status compare_buckets(game *g, int64_t one, int64_t other, ap_error *err) {
  int64_t pair[] = {ap_min(one, other), ap_max(one, other)};
  const player *a = &g->players[pair[0]], *b = &g->players[pair[1]];
  bucket_run now[] = {bucket_of(a), bucket_of(b)};
  if (!now[0].first->joins_next && !now[1].first->joins_next)
    return AP_OK;
  bucket_run *last = ap_map_insert(&g->last_buckets, g->arena, pair, sizeof pair, sizeof now, NULL);
  if (!last)
    return ap_out_of_memory(err);
  bool goes_on[2];
  for (int i = 0; i < 2; i++) {
    goes_on[i] = last[i].job == now[i].job && last[i].first == now[i].first;
    last[i] = now[i];
  }
  if (goes_on[0] == goes_on[1])
    return AP_OK;
  return ap_fail(err, AP_INVALID,
                 "programs %" PRId64 " and %" PRId64 " bucket their messages differently: in only "
                 "one of them does the %s share a bucket with their exchange before it",
                 pair[0], pair[1], ap_instruction_phrase(g->plan, a->cursor.program, a->next).text);
}

static ap_status complete(game *g, const ap_type *from, const ap_type *to, ap_error *err) {
  int64_t count = 0;
  for (int side = 0; side < 2; side++) {
    const player_list *list = players_of(g, side ? to : from);
    for (int64_t i = 0; i < list->count; i++) {
      const player *p = list->items[i];
      bool sends = ap_program_has_mesh(g->plan, p->cursor.program, from->layout.mesh);
      if (side == 0 || !sends)
        g->attendees[count++] = (ap_attendee){
            .program = p - g->players,
            .job = p->cursor.job,
            .instruction = p->next - p->cursor.program->instructions,
            .sends = sends,
            .receives = ap_program_has_mesh(g->plan, p->cursor.program, to->layout.mesh)};
    }
  }
  for (int64_t i = 1; i < count; i++)
    for (int64_t j = 0;
         j < i && g->players[g->attendees[i].program].next->collective == AP_STEP_EXCHANGE; j++)
      AP_TRY(compare_buckets(g, g->attendees[j].program, g->attendees[i].program, err));
  for (int64_t i = 0; i < count; i++)
    advance(g, &g->players[g->attendees[i].program]);
  return g->visit ? g->visit(g->context, count, g->attendees, err) : AP_OK;
}

/* Follows who waits for whom, from a player that is stuck, to the cause. */
static ap_status diagnose(const game *g, player *p, ap_error *err) {
  for (player *other; (other = find_absent(g, p)); p = other) {
    int64_t mine = p - g->players, theirs = other - g->players;
    ap_phrase call = ap_instruction_phrase(g->plan, p->cursor.program, p->next);
    p->suspected = true;
    if (!other->next)
      return ap_fail(err, AP_INVALID,
                     "program %" PRId64 " issues the %s, which program %" PRId64 " never joins",
                     mine, call.text, theirs);
    ap_phrase instead = ap_instruction_phrase(g->plan, other->cursor.program, other->next);
    if (p->sides[0]->layout.mesh == other->sides[0]->layout.mesh &&
        p->sides[1]->layout.mesh == other->sides[1]->layout.mesh)
      return ap_fail(err, AP_INVALID,
                     "programs %" PRId64 " and %" PRId64
                     " issue different collectives or buckets: the %s, "
                     "and the %s",
                     mine, theirs, call.text, instead.text);
    if (other->suspected)
      return ap_fail(err, AP_INVALID,
                     "there is a cycle of waits: the %s of program %" PRId64
                     " needs program %" PRId64 ", which waits in the %s",
                     call.text, mine, theirs, instead.text);
  }
  return ap_fail(err, AP_INVALID, "the programs' collectives do not match");
}

ap_status ap_check_collectives(const ap_plan *plan, ap_meeting_visitor *visit, void *context,
                               ap_arena *scratch, ap_error *err) {
  game g = {.plan = plan, .visit = visit, .context = context, .arena = scratch};
  AP_TRY_NEW(scratch, g.attendees, plan->num_programs, err);
  AP_TRY_NEW(scratch, g.players, plan->num_programs, err);
  AP_TRY_NEW(scratch, g.queue, plan->num_programs, err);
  AP_TRY_NEW(scratch, g.by_mesh, plan->num_meshes, err);
  for (int64_t i = 0; i < plan->num_programs; i++) {
    const ap_plan_program *program = &plan->programs[i];
    g.players[i].cursor.program = program;
    for (int64_t j = 0; j < program->num_meshes; j++)
      AP_TRY_PUSH(scratch, &g.by_mesh[program->meshes[j]], err, &g.players[i]);
  }
  for (int64_t i = 0; i < plan->num_programs; i++) {
    AP_TRY(find_shared(&g, &g.players[i], scratch, err));
    advance(&g, &g.players[i]);
  }
  while (g.num_queued > 0) {
    player *p = g.queue[--g.num_queued];
    p->queued = false;
    if (p->next && !find_absent(&g, p))
      AP_TRY(complete(&g, p->sides[0], p->sides[1], err));
  }
  for (int64_t i = 0; i < plan->num_programs; i++)
    if (g.players[i].next)
      return diagnose(&g, &g.players[i], err);
  return AP_OK;
}
