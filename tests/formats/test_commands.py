import io
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from streamrt._support.files import atomic_write
from streamrt.cli import main
from tests.formats.kit import DATA, op, recorded, repeat
from tests.support import assert_same


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command in a scratch folder, and returns its exit code and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def call(*args):
        monkeypatch.setattr(sys, "argv", ["streamrt", *map(str, args)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, "".join(capsys.readouterr())

    return call


def test_run(cli, device):
    inputs, outputs = recorded("while_shortest_paths")
    np.savez_compressed("in.npz", **inputs)
    for source in "in.npz", DATA / "nets/while_shortest_paths.npz":
        net = DATA / "nets/while_shortest_paths.pb"
        assert cli("run", net, "--inputs", source, "--output", "out", "--device", device) == (0, "")
        with np.load("out") as found:
            assert set(found) == set(outputs)
            for name, expected in outputs.items():
                assert_same(found[name], expected)


def test_run_saves_every_blob_if_none_is_declared(cli, tmp_path):
    (tmp_path / "net").write_text(op("ConstantFill", "", "file") + op("Copy", "file", "gpu_0/y"))
    assert cli("run", "net", "-o", "out.npz")[0] == 0
    with np.load("out.npz") as found:
        assert dict(found) == {"file": 0, "gpu_0/y": 0}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--max-rounds", 5], "max_rounds=5"),
        (["--timeout", 0.05], "still running"),
        (["--max-bytes", 1], "limit of 1 bytes"),
        (["--device", "?"], "not a device name"),
        (["--inputs", "net"], "net: this is not a whole .npz file"),
        (["--inputs", "absent"], "absent"),
    ],
)
def test_a_failed_run_keeps_the_old_output(cli, tmp_path, options, message):
    (tmp_path / "net").write_text(repeat(2**62))
    (tmp_path / "out").write_text("old")
    code, printed = cli("run", "net", "-o", "out", *options)
    assert (code, message in printed) == (2, True), printed
    assert (tmp_path / "out").read_text() == "old"


def test_bad_inputs(cli):
    def run():
        return cli("run", DATA / "nets/while_nested.pb", "--inputs", "in.npz", "-o", "out")[1]

    np.savez("in.npz", m=1)
    assert "needs 'n', which in.npz lacks; it has 'm'" in run()
    np.savez("in.npz", n=np.array([{}], object))
    assert "in.npz: array 'n': its dtype is object" in run()
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile("in.npz", "w") as archive:
        archive.writestr("n.npy", header.getvalue())
    assert "truncated" in run()


@pytest.mark.parametrize(
    "array",
    [
        np.arange(16, dtype="f4").reshape(4, 4),
        np.asfortranarray(np.arange(16, dtype=">f8").reshape(2, 8)),
        np.arange(16, dtype="u1"),
        np.float32(2.5),
        np.zeros((0, 3)),
    ],
)
def test_quantize_and_dequantize(cli, tmp_path, device, array):
    np.save("x.npy", array)
    code, printed = cli("quantize", "x.npy", "--bits", 4, "-o", "x.pb")
    assert code == 0
    assert f"{(tmp_path / 'x.pb').stat().st_size} bytes" in printed
    assert "largest error 0," in printed
    assert cli("dequantize", "x.pb", "-o", "y") == (0, "")
    assert_same(np.load("y"), array.astype("f4"))


def test_quantize_reports_its_error_and_refuses_bad_input(cli, tmp_path):
    np.save("x.npy", [0, 0.25, 1])
    assert "largest error 0.25," in cli("quantize", "x.npy", "--bits", 1, "-o", "x.pb")[1]
    np.save("x.npy", [np.nan])
    assert "x.npy: cannot quantise" in cli("quantize", "x.npy", "--bits", 1, "-o", "no")[1]
    assert "x.pb: this is not" in cli("quantize", "x.pb", "--bits", 1, "-o", "no")[1]
    assert "needs a QTensor" in cli("dequantize", DATA / "tensor/int8_4.pb", "-o", "no")[1]
    assert "'no/y'" in cli("dequantize", "x.pb", "-o", "no/y")[1]
    assert not (tmp_path / "no").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("quantize x.npy --bits 1 -o x.npy", "x.npy is an input"),
        ("dequantize x.pb -o ./x.pb", "x.pb is an input"),
        ("run net.pb --inputs x.npz -o x.npz", "x.npz is an input"),
        ("run net.pb --inputs x.npz -o net.pb", "net.pb is an input"),
        ("quantize x.npz --bits 1 -o out", "is a .npz file; save a .npy with np.save"),
        ("run net.pb --inputs x.npy -o out", "is a .npy file; save a .npz with np.savez"),
        ("dequantize net.pb -o out", "is it a net?"),
    ],
)
def test_mixed_up_files_are_named_and_left_alone(cli, tmp_path, command, message):
    np.save("x.npy", [0.1, 0.2, 0.7])
    np.savez("x.npz", n=3)
    shutil.copy(DATA / "qtensor/p3_u_6.pb", "x.pb")
    shutil.copy(DATA / "nets/while_cond_net.pb", "net.pb")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, printed = cli(*command.split())
    assert (code, message in printed) == (2, True), printed
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("stdout", ["/dev/stdout", "/dev/fd/1"])
def test_the_report_stays_out_of_a_piped_blob(cli, tmp_path, stdout):
    np.save("x.npy", [0.1, 0.2, 0.7])
    command = ["quantize", "x.npy", "--bits", "4", "-o"]
    report = cli(*command, "x.pb")[1]
    done = subprocess.run([sys.executable, "-m", "streamrt", *command, stdout], capture_output=True)
    assert (done.stdout, done.stderr.decode()) == ((tmp_path / "x.pb").read_bytes(), report)


def test_a_piped_array_is_not_called_damaged(cli):
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"), os.fdopen(writer, "wb", buffering=0) as pipe:
        pipe.write(np.lib.format.MAGIC_PREFIX)
        code, printed = cli("quantize", f"/dev/fd/{reader}", "--bits", 4, "-o", "x.pb")
    assert (code, "save it to a file first" in printed) == (2, True), printed


def test_atomic_write(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_text("old")
    target.chmod(0o600)
    link.symlink_to(target)

    def write(error=None):
        with atomic_write(link) as file:
            file.write(b"new")
            assert target.read_text() == "old"
            if error:
                raise error

    with pytest.raises(KeyboardInterrupt):
        write(KeyboardInterrupt)
    write()
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o600)
    assert link.is_symlink()
    assert sorted(tmp_path.iterdir()) == [link, target]


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with atomic_write(tmp_path / "pipe") as file:
            file.write(b"new")
        assert reader.read() == b"new"
