"""Tensor files as the safetensors library writes them, and files given in their place."""

import io
import json
import pickle
import subprocess

import numpy as np
import pytest
from harness import BINARY, PATIENCE_SECONDS, load, save

PROGRAM = """
func.func @main(%x: tensor<4xf32> {ap.name = "model.x"}) -> (tensor<4xf32> {ap.name = "y"}) {
  %y = ap.neg %x : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}"""
SIGNED, UNSIGNED = [-2, 0, 1, 96], [2, 0, 1, 200]
STORED = {
    **{f"F{8 * n}": (np.array(SIGNED, f"<f{n}").tobytes(), SIGNED) for n in (2, 8)},
    **{f"I{8 * n}": (np.array(SIGNED, f"<i{n}").tobytes(), SIGNED) for n in (1, 2, 4, 8)},
    **{f"U{8 * n}": (np.array(UNSIGNED, f"<u{n}").tobytes(), UNSIGNED) for n in (1, 2, 4, 8)},
    "BF16": (bytes.fromhex("00c0 0000 803f c042"), SIGNED),
    "BOOL": (bytes([1, 0, 0, 1]), [1, 0, 0, 1]),
    "F8_E4M3": (bytes([0xC0, 0x01, 0x7E, 0x7F]), [-2, 2**-9, 448, np.nan]),
    "F8_E5M2": (bytes([0xC0, 0x01, 0x7B, 0x7C]), [-2, 2**-16, 57344, np.inf]),
}


def stored(dtype, data, name="model.x"):
    """With metadata, an unused tensor whose bytes come first, and a header padded by spaces."""
    header = {
        name: {"dtype": dtype, "shape": [4], "data_offsets": [8, 8 + len(data)]},
        "__metadata__": {"format": "pt", "note": "\0 模型"},
        "unused": {"dtype": "C64", "shape": [1], "data_offsets": [0, 8]},
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + bytes(8) + data


def written_by(write):
    stream = io.BytesIO()
    write(stream, np.ones(4))
    return stream.getvalue()


@pytest.mark.parametrize("dtype", STORED)
def test_another_dtype_is_converted_with_a_note(autopar, dtype):
    data, values = STORED[dtype]
    given = autopar.write(stored(dtype, data), "in")
    _, notes = autopar.succeed("run", autopar.write(PROGRAM), "--input", given, "--output=out")
    assert f"converting 'model.x' from {dtype} to F32" in notes
    np.testing.assert_array_equal(load(autopar.folder / "out")["y"], -np.array(values, "f4"))


def test_a_finite_value_does_not_become_infinite_in_bf16(autopar):
    program = autopar.write(PROGRAM.replace("f32", "bf16"))
    given = save(autopar.folder / "in", {"model.x": np.array([0, 3e38, np.finfo("f4").min, 0])})
    assert "element 2 of 'model.x'" in autopar.refuse("run", program, "--input", given)


def test_a_stream_is_read_only_as_far_as_its_header_says(autopar):
    given, output = autopar.write(stored("I32", STORED["I32"][0]), "in"), autopar.folder / "out"
    command = [BINARY, "run", autopar.write(PROGRAM), "--input=-", "--output", output]
    with subprocess.Popen(["cat", given, "/dev/zero"], stdout=subprocess.PIPE) as endless:
        subprocess.run(command, stdin=endless.stdout, check=True, timeout=PATIENCE_SECONDS)
    assert list(-load(output)["y"]) == SIGNED


WHOLE = stored("F64", STORED["F64"][0])
OTHER = "expected a safetensors file"
WRONG = {
    "npy": (written_by(np.save), OTHER),
    "npz": (written_by(np.savez), OTHER),
    "pickle": (pickle.dumps({"model.x": [1.0] * 4}), OTHER),
    "pointer": (b"version https://git-lfs.example/spec/v1\nsize 12\n", "a Git LFS pointer"),
    "index": (json.dumps({"weight_map": {}}, indent=2).encode(), OTHER),
    "empty": (b"", "empty"),
    "cut in the header": (WHOLE[:40], "cut short"),
    "cut in the data": (WHOLE[:-1], "lacks 1 bytes of 'model.x'"),
    "huge header": ((2**30).to_bytes(8, "little") + b"{}", "limit of 100 MB"),
    "crowded header": ((3 * 2**22).to_bytes(8, "little") + b"[]," * 2**22, "4194304 values"),
    "overflow": (stored("F64", np.array([1, 2, 1e300, 4]).tobytes()), "element 2 of 'model.x'"),
    "misspelt": (stored("F32", bytes(16), "modle.x"), "did you mean 'modle.x'"),
    "wrapped": (stored("F32", bytes(16), "_orig_mod.model.x"), "mean '_orig_mod.model.x'"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_file_is_named_with_the_cause(autopar, case):
    content, cause = WRONG[case]
    program = autopar.write(PROGRAM)
    message = autopar.refuse("run", program, "--input", autopar.write(content, "weights"))
    assert "weights: " in message and cause in message
    status, _, message = autopar.call("run", program, "--input=-", stdin=content)
    assert status == 1 and "standard input: " in message and cause in message


def test_a_stream_larger_than_memory_is_not_read(autopar):
    huge = stored("F32", b"").replace(b"[8, 8]}, ", b"[8, %d]}," % 2**60)
    huge = (len(huge) - 16).to_bytes(8, "little") + huge[8:]
    status, _, message = autopar.call("run", autopar.write(PROGRAM), "--input=-", stdin=huge)
    assert status == 1 and "give it as a file" in message


@pytest.mark.parametrize("verb", ["run", "compile", "explain"])
def test_tensors_given_as_the_program(autopar, verb):
    tensors = save(autopar.folder / "weights", {"x": np.full(1000, 6.17e16)})
    message = autopar.refuse(verb, tensors, "-o", "plan")
    assert "weights:1:" in message and "this is not text" in message
