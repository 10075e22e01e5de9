"""Makes a virtual environment that sees this Python's packages, if PyTorch is among them.

Then nothing that is here already is downloaded again, and a machine with no network can build.
`--system-site-packages` would not do: it skips an enclosing virtual environment.
"""

import importlib.util
import site
import sys
import sysconfig
import venv
from pathlib import Path


def main(folder: Path) -> None:
    if (folder / "bin" / "pip").exists():
        return
    venv.create(folder, with_pip=True, symlinks=True)
    if importlib.util.find_spec("torch") is None:
        return
    inner = sysconfig.get_path("purelib", "posix_prefix", vars={"base": str(folder)})
    outer = [
        path for path in (site.getusersitepackages(), *site.getsitepackages()) if path in sys.path
    ]
    lines = [f"import site; site.addsitedir({path!r})\n" for path in outer]
    Path(inner, "outer_packages.pth").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
