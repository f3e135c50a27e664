"""Compiles a Llama's AdamW step under ZeRO-3 and tp in JAX, and prints the seconds as JSON.

No array is allocated. The time of single passes comes from XLA's own trace events.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import jax
import llama
import llama_jax

PASSES = {"shardy": "shardy-xla", "spmd": "spmd-partitioning"}


def measure(model: llama_jax.Llama) -> dict[str, float]:
    start = time.perf_counter()
    lowered = model.lower()
    seconds = {"lower": time.perf_counter() - start}
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            start = time.perf_counter()
            lowered.compile()
            seconds["compile"] = time.perf_counter() - start
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events: defaultdict[str, float] = defaultdict(float)
    for plane in trace.planes:
        for line in plane.lines:
            for event in line.events:
                events[event.name] += event.duration_ns / 1e9
    for name, event_name in PASSES.items():
        if event_name not in events:
            raise SystemExit(f"the trace of JAX {jax.__version__} has no pass '{event_name}'")
        seconds[name] = events[event_name]
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=json.loads, required=True, help="a llama.Size, as JSON")
    parser.add_argument("--dp", type=int, required=True)
    parser.add_argument("--tp", type=int, required=True)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", args.dp * args.tp)
    jax.config.update("jax_enable_compilation_cache", False)
    model = llama_jax.Llama(llama.Size(**args.size), args.dp, args.tp, zero3=True)
    print(json.dumps(measure(model)))


if __name__ == "__main__":
    main()
