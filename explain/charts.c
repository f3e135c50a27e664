#include "explain/charts.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/checked.h"
#include "explain/memory.h"

enum { LEFT = 104, PLOT = 960, RIGHT = 72, GAP = 5 };

static int64_t first_chunk(const ap_plan_program *program) {
  int64_t chunk = INT64_MAX;
  for (int64_t i = 0; i < program->num_jobs; i++)
    if (program->jobs[i].kind == 'F')
      chunk = ap_min(chunk, program->jobs[i].chunk);
  return chunk;
}

/* Stages are numbered in the order in which the model reaches them. */
static int64_t stage_of(const ap_plan *plan, int64_t program) {
  int64_t own = first_chunk(&plan->programs[program]), stage = 0;
  for (int64_t i = 0; i < plan->num_programs; i++) {
    int64_t chunk = first_chunk(&plan->programs[i]);
    stage += chunk < own || (chunk == own && i < program);
  }
  return stage;
}

static void begin_chart(const explanation *s, ap_text *page, const char *label, int height) {
  ap_text_printf(page, "<svg role=\"img\" aria-label=\"%s\" viewBox=\"0 0 %d %" PRId64 "\">\n",
                 label, LEFT + PLOT + RIGHT, s->plan->num_programs * (height + GAP));
}

/* What follows is drawn from the top left of the lane's plot. */
static void begin_lane(const explanation *s, ap_text *page, int64_t program, int height,
                       const char *figure) {
  enum { LONGEST_LIST = 13 };
  int64_t stage = stage_of(s->plan, program), count = s->ranks[program].count;
  ap_phrase list = ranks_phrase(&s->ranks[program]);
  ap_text_printf(page,
                 "<g transform=\"translate(%d %" PRId64 ")\">"
                 "<rect class=\"idle\" width=\"%d\" height=\"%d\"/>"
                 "<text x=\"%d\" y=\"%d\">stage %" PRId64 "</text>"
                 "<text class=\"faint\" x=\"%d\" y=\"%d\">%s</text>"
                 "<text class=\"faint\" x=\"%d\" y=\"%d\">%s</text>\n",
                 LEFT, stage * (height + GAP), PLOT, height, -LEFT, height / 2 - 2, stage, -LEFT,
                 height / 2 + 11,
                 strlen(list.text) > LONGEST_LIST
                     ? phrase("%" PRId64 " ranks", count).text
                     : phrase("rank%s %s", count == 1 ? "" : "s", list.text).text,
                 PLOT + 8, height / 2 + 4, figure);
}

/* A stage's first chunk is 0, its second 1, and so on around. */
static int64_t shade_of(const explanation *s, const ap_job *job) {
  enum { NUM_SHADES = 3 };
  return job->chunk / s->plan->num_programs % NUM_SHADES;
}

static const char *role_name(char kind) {
  int role = 0;
  while (role < NUM_ROLES - 1 && roles[role].kind != kind)
    role++;
  return roles[role].name;
}

static void draw_job(const explanation *s, ap_text *page, const ap_job *job,
                     const ap_job_time *part, int height) {
  const double thinnest = 3, digit_width = 6.5, scale = PLOT / s->schedule.length;
  double width = (part->end - part->start) * scale, x = part->start * scale;
  bool is_once = job->kind == 'P' || job->kind == 'O';
  if (job->kind == 'T' || (width == 0 && !is_once))
    return;
  if (is_once && width < thinnest) {
    width = thinnest;
    x -= job->kind == 'P' ? thinnest : 0;
  }
  ap_text_printf(page,
                 "<rect class=\"%c shade%" PRId64
                 "%s\" x=\"%.2f\" width=\"%.2f\" height=\"%d\"><title>%s",
                 job->kind, is_once ? 0 : shade_of(s, job), width > thinnest ? " apart" : "", x,
                 width, height, role_name(job->kind));
  if (!is_once)
    ap_text_printf(page, ", micro-batch %" PRId64 ", chunk %" PRId64 ", %s", job->micro_batch,
                   job->chunk, seconds_phrase(part->end - part->start).text);
  ap_text_puts(page, "</title></rect>");
  ap_phrase label = phrase("%" PRId64, job->micro_batch);
  if (!is_once && width > digit_width * (double)strlen(label.text) + 1)
    ap_text_printf(page, "<text class=\"job\" x=\"%.2f\" y=\"%d\">%s</text>", x + width / 2,
                   height / 2 + 4, label.text);
  ap_text_puts(page, "\n");
}

void chart_timeline(const explanation *s, ap_text *page) {
  enum { HEIGHT = 30 };
  begin_chart(s, page, "The jobs of each stage over the step", HEIGHT);
  for (int64_t i = 0; i < s->plan->num_programs; i++) {
    const lane *l = &s->schedule.lanes[i];
    double idle = fmax(1 - l->times->busy / s->schedule.length, 0);
    begin_lane(s, page, i, HEIGHT, phrase("%.0f%% idle", 100 * idle).text);
    for (int64_t j = 0; j < l->program->num_jobs; j++)
      draw_job(s, page, &l->program->jobs[j], &l->times->jobs[j], HEIGHT);
    ap_text_puts(page, "</g>\n");
  }
  ap_text_puts(page, "</svg>\n");
}

static void draw_curve(ap_text *page, const memory_curve *curve, int height, double scale) {
  ap_text_printf(page, "<path class=\"live\" d=\"M0 %d", height);
  for (int i = 0; i < MEMORY_SLICES; i++)
    if (i == 0 || curve->live[i] != curve->live[i - 1])
      ap_text_printf(page, "H%dV%.1f", i * PLOT / MEMORY_SLICES,
                     height - (double)curve->live[i] * scale);
  double resident = (double)curve->resident * scale;
  ap_text_printf(
      page, "H%dV%dZ\"/><rect class=\"resident\" y=\"%.1f\" width=\"%d\" height=\"%.1f\"/></g>\n",
      PLOT, height, height - resident, PLOT, resident);
}

ap_status chart_memory(explanation *s, ap_text *page, ap_error *err) {
  const ap_plan *plan = s->plan;
  int height = plan->num_programs == 1 ? 120 : 40;
  int64_t highest = 1;
  memory_curve *curves;
  AP_TRY_NEW(&s->arena, curves, plan->num_programs, err);
  for (int64_t i = 0; i < plan->num_programs; i++) {
    AP_TRY(memory_follow(plan, &s->schedule.lanes[i], s->schedule.length, err, &curves[i]));
    highest = ap_max(highest, curves[i].highest);
  }
  begin_chart(s, page, "The memory of each stage over the step", height);
  for (int64_t i = 0; i < plan->num_programs; i++) {
    begin_lane(s, page, i, height, bytes_phrase(curves[i].highest).text);
    draw_curve(page, &curves[i], height, height / (double)highest);
  }
  ap_text_puts(page, "</svg>\n");
  return AP_OK;
}
