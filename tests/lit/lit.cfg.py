"""Runs the RUN lines of every .mlir file under this folder. meson.build passes the paths."""

import os

import lit.formats

config = globals()["config"]
params = globals()["lit_config"].params

config.name = "autopar"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = params["scratch"]

config.environment["PATH"] = os.pathsep.join([params["tools"], params["llvm"], os.environ["PATH"]])
config.environment["AUTOPAR_CACHE_DIR"] = os.path.join(params["scratch"], "cache")

config.substitutions += [
    ("%mlp", os.path.join(config.test_source_root, "..", "..", "examples", "mlp.mlir")),
    ("%llama", params["llama"]),
    # FileCheck options: no collective, or no change of layout at all, but those that are checked.
    ("%no-other-collective", "--implicit-check-not='ap.{{all_|reduce_sc|broadcast_fr|exchange}}'"),
    (
        "%no-other-step",
        "--implicit-check-not='ap.{{all_|reduce_sc|broadcast_fr|exchange|local_|relabel|reshard}}'",
    ),
    # Without MLIR's own calls of the verifier, a mistake is found by this pass or not at all.
    (
        "%only-ap-verify",
        "--mlir-very-unsafe-disable-verifier-on-parsing --verify-each=false --ap-verify",
    ),
    ("%reshard-passes", "--ap-decompose-reshard --ap-fold-reshard --ap-reshard-op"),
]
