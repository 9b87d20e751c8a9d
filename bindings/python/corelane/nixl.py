"""Makes the back end CORELANE known to this environment's NIXL: python -m corelane.nixl install"""

import argparse
import ctypes
import os
import re
import sys
from importlib import metadata
from pathlib import Path

PLUGIN = Path(__file__).resolve().with_name("libplugin_CORELANE.so")


def _plugin_folders() -> dict[Path, str | None]:
    """Where NIXL looks for plugins, with its version where that is known."""
    folders: dict[Path, str | None] = {}
    # This replaces NIXL's own folder.
    if named := os.environ.get("NIXL_PLUGIN_DIR"):
        folders[Path(named).resolve()] = None
    for wheel in metadata.distributions():
        # The wheel named nixl only depends on one for each major version of CUDA.
        name = (wheel.name or "").replace("-", "_")
        if re.fullmatch(r"nixl(_cu\d+)?", name):
            folder = Path(str(wheel.locate_file(f".{name}.mesonpy.libs/plugins")))
            if folder.is_dir():
                folders[folder.resolve()] = wheel.version
    return folders


def _refusal(version: str) -> str:
    ask = ctypes.CDLL(str(PLUGIN)).nixl_plugin_refusal
    ask.restype = ctypes.c_char_p
    return str(ask(version.encode()).decode())


def _install() -> None:
    if not PLUGIN.exists():
        sys.exit(
            "this Corelane was built without the NIXL plugin; install g++ 10 or later, and then "
            "Corelane again"
        )
    folders = _plugin_folders()
    if not folders:
        sys.exit(
            f"{sys.executable} has no NIXL; run pip install nixl, or name NIXL's folder of "
            "plugins in NIXL_PLUGIN_DIR"
        )
    for version in filter(None, folders.values()):
        if refusal := _refusal(version):
            sys.exit(refusal)
    for folder in folders.keys() - {PLUGIN.parent}:
        link = folder / PLUGIN.name
        link.unlink(missing_ok=True)
        # A relative link follows upgrades of Corelane, and moves with the environment.
        link.symlink_to(os.path.relpath(PLUGIN, folder))
        print(f"installed {link}")


def _uninstall() -> None:
    for folder in _plugin_folders():
        if (link := folder / PLUGIN.name).is_symlink():
            link.unlink()
            print(f"removed {link}")


def main() -> None:
    actions = {"install": _install, "uninstall": _uninstall}
    parser = argparse.ArgumentParser(
        "python -m corelane.nixl", description="Corelane as a back end of NIXL."
    )
    parser.add_argument("action", choices=actions)
    try:
        actions[parser.parse_args().action]()
    except OSError as error:
        sys.exit(f"{error}; run this as the user who installed NIXL")


if __name__ == "__main__":
    main()
