"""The flags with which the tests run padded.mlir."""

from pathlib import Path

PROGRAM = Path(__file__).with_name("padded.mlir")
TRAIN = ["--optimizer=none", "--amp=bf16"]
SPLITS = {
    "whole": [],
    "uneven-batch": ["--mesh=x=2", "--shard=?=x,_,_,_"],
    "query-heads-alone": ["--mesh=x=4", "--shard=q=_,_,x,_"],
    "queries": ["--mesh=x=2", "--shard=q=_,x,_,_"],
}
