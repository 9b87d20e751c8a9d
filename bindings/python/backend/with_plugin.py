"""The build back end for pip: maturin's, with the NIXL plugin built first."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"
maturin = importlib.import_module("maturin")

BINDINGS = Path(__file__).resolve().parents[2]
PLUGIN = BINDINGS / "python/corelane/libplugin_CORELANE.so"


def __getattr__(hook: str) -> Any:
    return getattr(maturin, hook)


def has_compiler() -> bool:
    probe = "${CXX:-c++} -std=c++20 -fsyntax-only -x c++ -include concepts /dev/null"
    return subprocess.run(probe, shell=True, check=False).returncode == 0


def build_plugin() -> None:
    # With both packages, the dependencies get the features that maturin will ask for.
    cargo = "cargo build --release -p corelane-c -p corelane-python --message-format=json-render-diagnostics"
    settings = os.environ | {"PYO3_PYTHON": sys.executable}
    output = subprocess.check_output(cargo.split(), cwd=BINDINGS, env=settings)
    lines = output.splitlines()
    files = [file for line in lines for file in json.loads(line).get("filenames", ())]
    library = next(file for file in files if file.endswith("libcorelane_c.a"))
    subprocess.run([BINDINGS / "nixl/build", library, PLUGIN.parent], check=True)


def build_wheel(*arguments: Any, **keywords: Any) -> Any:
    try:
        if has_compiler():
            build_plugin()
        else:
            print("no C++20 compiler: the NIXL plugin is left out", file=sys.stderr)
        return maturin.build_wheel(*arguments, **keywords)
    finally:
        PLUGIN.unlink(missing_ok=True)
