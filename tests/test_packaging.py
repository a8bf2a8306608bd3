import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_the_code_and_finds_its_configs(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        archive.extractall(tmp_path / "installed")
    sources = {file.relative_to(ROOT).as_posix() for file in ROOT.glob("autopar/**/*.py")}
    configs = {f"autopar/{file.relative_to(ROOT).as_posix()}" for file in ROOT.glob("configs/**/*.toml")}
    assert sources | configs <= names
    assert all(name.startswith(("autopar/", "autopar-")) for name in names)
    assert any(name.endswith("/LICENSE") for name in names)

    found = subprocess.check_output(
        [sys.executable, "-c", "from autopar.cli.config import find_config; print(find_config('gpt-tiny'))"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "installed")},
        text=True,
    )
    assert (tmp_path / "installed/autopar/configs/gpt-tiny.toml").samefile(found.strip())
