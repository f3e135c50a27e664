"""Plans a training step of DeepSeek-V3 at full size, from Hugging Face's own model on `meta`.

Run it with the Python that has the package. docs/performance.md gives the method.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import autopar
import torch
import transformers
from commands import output_of
from results import table

LENGTH = 4096
SIZES = ("received", "state", "peak")


def export(path: Path, rows: int) -> float:
    """Returns the seconds. The default configuration is that of the 671 B model."""
    start = time.perf_counter()
    with torch.device("meta"):
        model = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(use_cache=False))
    ids = torch.ones(rows, LENGTH, dtype=torch.long)
    autopar.export(model, {"input_ids": ids, "labels": ids}, path)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[1] / "build")
    parser.add_argument("--dp", type=int, default=8)
    parser.add_argument("--ep", type=int, default=64)
    parser.add_argument("--capacities", type=float, nargs="+", default=[2, 64])
    args = parser.parse_args()
    flags = [f"--mesh=dp={args.dp},ep={args.ep}", "--zero=3", "--recompute=model.layers.*"]
    flags += ["--optimizer=adamw", "--amp=bf16", "--target=cuda", "--rank=0", "--json"]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "deepseek.mlir"
        print(f"Tracing takes {export(program, args.dp * args.ep):.0f} s.\n")
        for capacity in args.capacities:
            words = [args.build / "tools/autopar", "explain", program, *flags]
            report = json.loads(output_of(*words, f"--expert-capacity={capacity}"))
            sizes = (f"{report['ranks'][0][f'{name}_bytes'] / 1e9:.1f} GB" for name in SIZES)
            rows.append([f"{capacity:g}", f"{report['compile_seconds']:.1f} s", *sizes])
    print(table(["Expert capacity", "Compile time", *(name.title() for name in SIZES)], rows))


if __name__ == "__main__":
    main()
