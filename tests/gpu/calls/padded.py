"""The programs that go to cuDNN, and the flags with which the tests run padded.mlir."""

from pathlib import Path

PROGRAM = Path(__file__).with_name("padded.mlir")
CONVNET = PROGRAM.with_name("convnet.mlir")
PACKED = PROGRAM.with_name("packed.mlir")
TRAIN = ["--optimizer=none", "--amp=bf16"]
SPLITS = {
    "whole": [],
    "uneven-batch": ["--mesh=x=2", "--shard=?=x,_,_,_"],
    "query-heads-alone": ["--mesh=x=4", "--shard=q=_,_,x,_"],
    "queries": ["--mesh=x=2", "--shard=q=_,x,_,_"],
    "zigzag": ["--mesh=cp=2", "--context-method=gather"],
}
