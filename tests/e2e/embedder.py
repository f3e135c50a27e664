"""embedder.py LIBRARY PLAN own|theirs: one rank of a program that opens sessions in turn.

With `own` it starts and ends MPI itself. It prints one line of JSON.
"""

import ctypes
import json
import sys
from ctypes import byref, c_double, c_int, c_int64, c_void_p

library, plan_path, owner = sys.argv[1:]
runtime = ctypes.CDLL(library)
error = ctypes.create_string_buffer(2048)
plan = c_void_p()


class Config(ctypes.Structure):
    _fields_ = (("seed", c_int64), ("timeout", c_double), ("ignores_launcher", ctypes.c_bool))


def insist(status):
    if status != 0:
        sys.exit(error.value.decode())


def open_session(config):
    session = c_void_p()
    return runtime.ap_session_open(plan, byref(config), error, byref(session)), session


def loss_and_input(config):
    """The plan's tensor 0 is its one input, of eight floats."""
    status, session = open_session(config)
    insist(status)
    loss, values = c_double(), (ctypes.c_float * 8)()
    insist(runtime.ap_session_feed_seeded(session, c_int64(0), error))
    insist(runtime.ap_session_step(session, c_double(0), error, byref(loss)))
    insist(runtime.ap_session_fetch_everywhere(session, c_int64(0), values, c_int64(32), error))
    found["rank"] = max(found["rank"], runtime.ap_session_first_rank(session))
    runtime.ap_session_close(session)
    return [loss.value, *values]


found = {"rank": 0}
if owner == "own":
    mpi = ctypes.CDLL("libmpi.so.40")
    insist(mpi.MPI_Init(None, None))
insist(runtime.ap_plan_load(plan_path.encode(), error, byref(plan)))
found["processes"] = [loss_and_input(Config(seed=1))]
assert open_session(Config(seed=found["rank"]))[0] != 0
found["refusal"] = error.value.decode()
found["processes"].append(loss_and_input(Config(seed=2)))
found["threads"] = [loss_and_input(Config(seed=seed, ignores_launcher=True)) for seed in (1, 2)]
if owner == "own":
    insist(mpi.MPI_Barrier(byref(c_int.in_dll(mpi, "ompi_mpi_comm_world"))))
    insist(mpi.MPI_Finalize())
    assert open_session(Config())[0] != 0
    found["after the end"] = error.value.decode()
sys.stdout.write(json.dumps(found) + "\n")
