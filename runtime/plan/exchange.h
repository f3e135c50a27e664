/* Who sends what to whom in an exchange, derived by each rank alone from the two types.
 *
 * A piece is where a source block meets a target block. A rank that holds the piece sends nothing
 * and receives nothing for it. The other ranks that need part of a source block are numbered, and
 * dealt in turn to the ranks that hold a copy of it, so both ends agree without talking. On one
 * mesh, data never crosses an axis that stays pending or that holds copies on both sides. */
#ifndef AP_RUNTIME_PLAN_EXCHANGE_H
#define AP_RUNTIME_PLAN_EXCHANGE_H

#include "base/layout.h"

/* Never empty. */
typedef struct ap_piece {
  int64_t peer;
  ap_box box;     /* in the whole tensor */
  int64_t addend; /* of a receive: the sender's index among the axes that are reduced */
} ap_piece;

/* Returns false to stop the walk, which then returns false too. */
typedef bool ap_piece_visitor(void *context, const ap_piece *piece);

/* Equal boxes are visited one after another. */
bool ap_exchange_sends(const ap_type *from, const ap_type *to, int64_t rank,
                       ap_piece_visitor *visit, void *context);

/* Includes the piece that `rank` holds, with itself as the peer. The addends of one box are visited
 * one after another, from 0. */
bool ap_exchange_receives(const ap_type *from, const ap_type *to, int64_t rank,
                          ap_piece_visitor *visit, void *context);

#endif
