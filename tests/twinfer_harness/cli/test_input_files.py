"""Inputs as people have them. The models hand their inputs back, to show what was read."""

import io
import os
import pickle
import shlex
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from support import reference_faults as faults
from support.command_line import echo_model
from support.onnx_models import run_onnxruntime
from support.operands import noise

A, B = noise(2, 3), noise(2, 3) + 1
X = noise(1, 3, 6, 5)


def save_tensor(path, array, name=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save_tensor(numpy_helper.from_array(array, name), path, "protobuf")


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("dimensions", [[2, 3], ["N", "M"]])
@pytest.mark.parametrize(
    "array", [A, np.asfortranarray(A), A.astype(">f4"), np.asfortranarray(A.astype(">f8"))]
)
def test_an_array_in_any_order(echo, tmp_path, array, dimensions):
    (tmp_path / "données a=b.NPY").write_bytes(npy(array))
    for spec in "données a=b.NPY", "x=données a=b.NPY":
        given = echo(echo_model(x=dimensions), "--input", spec)["x"]
        np.testing.assert_array_equal(given, A, strict=True)


def test_a_nameless_npz_and_a_pipe(echo):
    np.savez_compressed("in.npz", A)
    reader, writer = os.pipe()
    os.write(writer, npy(A))
    os.close(writer)
    for path in "in.npz", f"/dev/fd/{reader}":
        np.testing.assert_array_equal(echo(echo_model(x=A), "--input", path)["x"], A)
    os.close(reader)


@pytest.mark.parametrize(
    "specs",
    [
        ["both.npz"],
        ["b=second.npy", "a/0=first.pb"],
        ["first.pb", "b=both.npz"],
        ["second.npy", "named.pb"],
        ["arrays"],
        ["by position"],
        ["by position/test_data_set_0"],
        ["by name"],
    ],
    ids=" ".join,
)
def test_several_inputs(echo, tmp_path, specs):
    np.savez("both.npz", **{"b": B, "a/0": A})
    np.save("second.npy", B)
    save_tensor(tmp_path / "first.pb", A)
    save_tensor(tmp_path / "named.pb", A, "a/0")
    (tmp_path / "arrays/a").mkdir(parents=True)
    np.save("arrays/a/0.npy", A)
    np.save("arrays/b.npy", B)
    (tmp_path / "arrays/._b.npy").write_text("what macOS leaves behind")
    for name, array in ("input_0.pb", A), ("INPUT_1.PB", B), ("output_0.pb", X):
        save_tensor(tmp_path / "by position/test_data_set_0" / name, array, "stale")
    save_tensor(tmp_path / "by name/input_0.pb", B, "b")
    save_tensor(tmp_path / "by name/input_1.pb", A, "a/0")
    given = echo(echo_model(**{"a/0": ["N", 3], "b": B}), *(f"--input={spec}" for spec in specs))
    np.testing.assert_array_equal([given["a/0"], given["b"]], [A, B])


@pytest.mark.parametrize(
    ("specs", "words"),
    [
        (["1.npy"], "say which input 1.npy is, as NAME=1.npy"),
        (["1.npy", "2.npy"], "say which input"),
        (["a=1.npy"], "'b' is missing"),
        (["a=1.npy", "a=2.npy"], "1.npy and 2.npy both give 'a'"),
        (["a=1.npy", "c=2.npy"], "no input called 'c'"),
        (["a=pair.npz"], "none is called 'a'"),
        (["a=none.npy"], "cannot read none.npy"),
        (["a="], "NAME=PATH"),
        (["empty"], "holds no .npy or .pb"),
        (["sets"], "2 data sets"),
        (["sets/test_data_set_0"], "input_2.pb, but only 2"),
    ],
)
def test_nothing_is_guessed(twinfer_command, tmp_path, specs, words):
    np.save("1.npy", A)
    np.save("2.npy", B)
    np.savez("pair.npz", A, B)
    (tmp_path / "empty").mkdir()
    for index in 0, 1:
        save_tensor(tmp_path / f"sets/test_data_set_{index}/input_2.pb", A)
    flags = [f"--input={spec}" for spec in specs]
    status, _, err = twinfer_command("run", echo_model(a=A, b=B), *flags)
    assert (status, words in err) == (2, True), err


@pytest.mark.parametrize("dimensions", [[1, 3, 6, 5], ["N", 3, "H", "W"]])
def test_channels_last_is_named(twinfer_command, dimensions):
    np.save("x.npy", X.transpose(0, 2, 3, 1))
    status, _, err = twinfer_command("run", echo_model(x=dimensions), "--input", "x.npy")
    assert (status, "seems to be channels last" in err) == (2, True), err


@pytest.mark.parametrize("start", [b"\x80\x04", b"<!", b"PK", b"BM", b"\xff\xd8\xff\0"])
def test_a_raw_tensor_may_start_with_any_bytes(echo, tmp_path, start):
    content = start.ljust(24, b"\1")
    (tmp_path / "x.RAW").write_bytes(content)
    given = echo(echo_model(x=A), "--input", "x.RAW")["x"]
    assert (given.shape, given.dtype, given.tobytes()) == (A.shape, A.dtype, content)


def test_raw_tensors_in_a_folder(echo, tmp_path):
    ids, mask = np.arange(3), np.array([True, False])
    (tmp_path / "in").mkdir()
    ids.tofile("in/input_0.bin")
    np.uint8([255, 0]).tofile("in/mask.raw")
    np.save("in/a.npy", A)
    B.tofile("in/a.bin")
    given = echo(echo_model(ids=ids, mask=mask, a=A), "--input", "in")
    assert [x.tobytes() for x in given.values()] == [x.tobytes() for x in (ids, mask, A)]


def test_a_raw_tensor_must_fill_a_known_shape(twinfer_command, echo):
    A.tofile("x.bin")
    for dimensions, words in ([2, 4], "takes 32 bytes, but its raw"), (["N", 3], "--shape x=N,3"):
        status, _, err = twinfer_command("run", echo_model(x=dimensions), "--input", "x.bin")
        assert (status, words in err) == (2, True), err
    given = echo("echo.onnx", "--input", "x.bin", "--shape", "x=2,3")
    np.testing.assert_array_equal(given["x"], A)


def test_compare_takes_raw_results_and_inner_tensors(twinfer_command, model_file, tmp_path):
    model = onnx.load(model_file)
    model.graph.output.append(onnx.ValueInfoProto(name="second.out"))
    (tmp_path / "dump").mkdir()
    for factor, status in (1, 0), (2, 1):
        tensors = {"x": X, **run_onnxruntime(model, {"x": X})}
        tensors["second.out"] *= factor
        for name, array in tensors.items():
            array.tofile(f"dump/{name}.raw")
        assert twinfer_command("compare", model_file, "dump").status == status


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def declaring(*shape):
    stream = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue() + bytes(64)


def zipped(content):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", content)
    return stream.getvalue()


def external():
    tensor = onnx.TensorProto(data_type=1, dims=[2, 3], data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="echo.onnx")
    return tensor.SerializeToString()


DAMAGED = {
    "empty.npy": (b"", "it is empty"),
    "short.npy": (npy(A)[:-1], "cut short"),
    "header.npy": (npy(A).replace(b"(2, 3)", b"(2, 3("), "damaged"),
    "huge.npy": (declaring(10**9, 10**9), "max_tensor_bytes"),
    "objects.npy": (npy(np.array([Trap()])), "nothing is unpickled"),
    "pickle.npy": (pickle.dumps(Trap()), "nothing is unpickled"),
    "objects.npz": (zipped(npy(np.array([Trap()]))), "nothing is unpickled"),
    "short.npz": (zipped(npy(A))[:-30], "not a .npz file"),
    "huge.npz": (zipped(declaring(10**9, 10**9)), "max_tensor_bytes"),
    "pointer.npz": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "page.png": (b"<!DOCTYPE html>", "HTML"),
    "table.csv": (b"1,2,3\n4,5,6\n", "format is unknown"),
    "short.pb": (numpy_helper.from_array(A).SerializeToString()[:-1], "not an ONNX tensor"),
    "model.pb": (helper.make_model(onnx.GraphProto()).SerializeToString(), "not an ONNX tensor"),
    "external.pb": (external(), "another file"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_is_named(twinfer_command, tmp_path, name):
    content, words = DAMAGED[name]
    (tmp_path / name).write_bytes(content)
    status, _, err = twinfer_command("run", echo_model(x=A), "--input", name)
    assert (status, err.count("\n"), name in err, words in err) == (2, 1, True, True), err
    assert not (tmp_path / "unpickled").exists()


def test_compare_takes_test_data_and_loose_files(twinfer_command, model_file, tmp_path):
    y = run_onnxruntime(onnx.load(model_file), {"x": X})["third.out"]
    np.save("x.npy", X.astype("float64"))
    save_tensor(tmp_path / "set/input_0.pb", X)
    for factor, status in (1, 0), (2, 1):
        np.save("y.npy", y * factor)
        save_tensor(tmp_path / "set/output_0.pb", y * factor)
        for words in ["set"], ["y.npy", "--input", "x.npy"], ["third.out=y.npy", "x.npy"]:
            assert twinfer_command("compare", model_file, *words).status == status


def test_the_command_of_a_finding_repeats_its_inputs(twinfer_command, model_file):
    np.save("my x.npy", X)
    flags = "--backend", "reference", "--input", "x=my x.npy"
    with faults.last_channel_lost():
        first = twinfer_command("check", model_file, *flags, "--in-process", "--no-bisect")
        _, *again = shlex.split(first.out.split("again:")[1])
        assert twinfer_command(*again, "--in-process", "--no-bisect") == first
    assert again[-1] == "x=my x.npy"
