/* Stream capture and graphs. */
#include "tests/gpu/stand_ins/context.h"
