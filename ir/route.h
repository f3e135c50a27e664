/* The cheapest way from one layout to another, in single steps.
 *
 * A route reduces what is pending on as little data as it can, moves the result once, and makes new
 * axes pending last. Its cost is what the busiest rank receives. Nothing here looks at every rank.
 */
#ifndef AP_IR_ROUTE_H
#define AP_IR_ROUTE_H

#include "base/reshard_step.h"
#include "ir/program.h"

enum { AP_MAX_ROUTE_STEPS = 8 };

typedef struct ap_route {
  double bytes;
  int num_collectives;
  int num_steps;
  ap_layout stops[AP_MAX_ROUTE_STEPS]; /* the layout after each step */
} ap_route;

void ap_plan_route(const ap_type *from, const ap_layout *to, ap_route *out_route);

/* As ap_plan_route(), but remembered, since the layers of a model ask the same questions. */
void ap_find_route(ap_program *program, const ap_type *from, const ap_layout *to,
                   ap_route *out_route);
/* The cost of the route of a tensor like `type`. */
double ap_route_bytes(ap_program *program, const ap_type *type, const ap_layout *from,
                      const ap_layout *to);

#endif
