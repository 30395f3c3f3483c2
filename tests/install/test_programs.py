"""The `hexlift` program, as pip and as Cargo install it."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

FROM_PIP = Path(sys.executable).with_name("hexlift")


def call(program, *arguments, **variables):
    return subprocess.check_output([program, *arguments], env={**os.environ, **variables}, text=True)


@pytest.mark.parametrize("program", [FROM_PIP, os.environ["HEXLIFT_FROM_CARGO"]], ids=["pip", "cargo"])
def test_the_program_compiles_and_verifies(program):
    shutil.copy(Path(__file__).parents[2] / "examples/tiny.onnx", ".")
    assert call(program, "--version") == f"hexlift {metadata.version('hexlift')}\n"
    assert "Verification passed" in call(program, "compile", "tiny.onnx", "--soc", "8 Gen 3")


def test_the_runner_builds_from_the_sources_that_went_through_the_sdist(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['HEXLIFT_DEVICE_TOOLS']}/rust/bin", prepend=os.pathsep)
    fast = {"CARGO_PROFILE_RELEASE_OPT_LEVEL": "0", "HEXLIFT_HOME": "home"}
    runner = json.loads(call(FROM_PIP, "runner", "build", "aarch64-linux", "--json", **fast))["path"]
    assert Path(runner).read_bytes()[18:20] == (183).to_bytes(2, "little")  # ELF's number for aarch64


def test_the_package_is_typed_and_does_not_import_pytorch():
    assert "hexlift/py.typed" in map(str, metadata.files("hexlift"))
    assert call(sys.executable, "-c", "import hexlift, sys; print('torch' in sys.modules)") == "False\n"
