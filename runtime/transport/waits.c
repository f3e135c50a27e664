#include "runtime/transport/waits.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "runtime/host/machine.h"
#include "runtime/transport/transport.h"

enum { MOST_LISTED = 8 };

static void print_group(ap_text *text, const ap_grouping *grouping, int64_t rank) {
  const ap_mesh *mesh = grouping->mesh;
  int64_t position = ap_mesh_position(mesh, rank), size = ap_mesh_parts(mesh, grouping->axes);
  ap_text_puts(text, " over ");
  ap_axes_print(text, mesh, grouping->axes);
  ap_text_puts(text, ", in the group of ranks ");
  for (int64_t i = 0; i < size; i++) {
    if (size > MOST_LISTED && i == 3) {
      ap_text_puts(text, ", ...");
      i = size - 1;
    }
    ap_text_printf(text, "%s%" PRId64, i ? ", " : "",
                   ap_mesh_rank(mesh, ap_mesh_move(mesh, position, grouping->axes, i)));
  }
}

ap_wait_place ap_place_of_message(const ap_message *message) {
  return (ap_wait_place){.call = "an exchange",
                         .direction = message->is_send ? AP_SENDING : AP_RECEIVING,
                         .rank = message->peer};
}

ap_phrase ap_wait_phrase(const ap_wait_place *place) {
  ap_text text = {0};
  if (place->grouping)
    print_group(&text, place->grouping, place->rank);
  else if (place->direction != AP_NO_DIRECTION)
    ap_text_printf(&text, ", %s rank %" PRId64,
                   place->direction == AP_SENDING ? "sending to" : "receiving from", place->rank);
  ap_phrase phrase;
  snprintf(phrase.text, sizeof phrase.text, "%s%s", place->call, text.data ? text.data : "");
  ap_text_release(&text);
  return phrase;
}

ap_status ap_fail_as_late(const ap_wait_place *place, double timeout_seconds, ap_error *err) {
  return ap_fail(err, AP_FAILED, "timed out after %g s in %s", timeout_seconds,
                 ap_wait_phrase(place).text);
}

void ap_wait_board_post(ap_wait_board *board, const ap_wait_place *place) {
  pthread_mutex_lock(&board->lock);
  board->place = *place;
  board->postings++;
  pthread_mutex_unlock(&board->lock);
}

int64_t ap_wait_board_read(ap_wait_board *board, ap_wait_place *out_place) {
  pthread_mutex_lock(&board->lock);
  *out_place = board->place;
  int64_t postings = board->postings;
  pthread_mutex_unlock(&board->lock);
  return postings;
}

ap_patience ap_patience_start(void) { return (ap_patience){.last_look = ap_seconds_now()}; }

double ap_patience_spent(ap_patience *patience) {
  double now = ap_seconds_now();
  patience->spent += fmin(now - patience->last_look, 2 * AP_PATIENCE_TICK_SECONDS);
  patience->last_look = now;
  return patience->spent;
}
