"""feeder.py LIBRARY PLAN: one rank that feeds values of its own to the plan of line.py.

It prints one line of JSON.
"""

import ctypes
import json
import sys
from ctypes import byref, c_double, c_int64, c_void_p

runtime = ctypes.CDLL(sys.argv[1])
error = ctypes.create_string_buffer(2048)
plan, session, loss = c_void_p(), c_void_p(), c_double()


def insist(status):
    if status != 0:
        sys.exit(error.value.decode())


def feed(function, tensor, values):
    data = (ctypes.c_float * len(values))(*values)
    insist(function(session, c_int64(tensor), data, c_int64(ctypes.sizeof(data)), error))


insist(runtime.ap_plan_load(sys.argv[2].encode(), error, byref(plan)))
insist(runtime.ap_session_open(plan, None, error, byref(session)))
rank = runtime.ap_session_first_rank(session)
feed(runtime.ap_session_feed, 0, [1] * 17 + [1 + rank])
feed(runtime.ap_session_feed_frozen, 1, [1 + rank] * 9)
feed(runtime.ap_session_feed, 2, [2 + rank] * 9)
assert runtime.ap_session_step(session, c_double(1), error, byref(loss)) != 0
found = {"refusal": error.value.decode()}
feed(runtime.ap_session_feed, 0, [1] * 18)
insist(runtime.ap_session_step(session, c_double(1), error, byref(loss)))
insist(runtime.ap_session_save(session, b"c", error))
feed(runtime.ap_session_feed_frozen, 1, [5] * 9)
assert runtime.ap_session_load(session, b"c", error) != 0
found |= {"loss": loss.value, "load": error.value.decode()}
runtime.ap_session_close(session)
sys.stdout.write(json.dumps(found) + "\n")
