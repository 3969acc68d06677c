"""Set up .venv in this folder if need be, then run a command in it. It needs nothing but Python.

python bootstrap.py transom generate "Why is the sky blue?"
python bootstrap.py pytest
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PROGRAMS = ROOT / ".venv" / "bin"
# On Linux, plain `torch` brings gigabytes of CUDA. The +cpu build can come only from PyTorch's index or a local copy.
CPU_TORCH = ["torch==2.13.0+cpu", "--no-deps", "--retries=1", "--extra-index-url=https://download.pytorch.org/whl/cpu"]


def install(*arguments):
    if subprocess.run(
        [PROGRAMS / "python", "-m", "pip", "install", "--quiet", *arguments], stdout=sys.stderr
    ).returncode:
        sys.exit(f"could not install {arguments[0]}; see pip's message above")


def set_up(extras):
    """The stamp is written last, so an interrupted set-up is done again."""
    stamp, project = PROGRAMS.parent / f"installed{extras}", (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == project:
        return
    print(f"Setting up {PROGRAMS.parent}; this takes a few minutes, once.", file=sys.stderr)
    if not (PROGRAMS / "pip").exists():
        venv.create(PROGRAMS.parent, symlinks=True, with_pip=True)
    if sys.platform == "linux":
        install(*CPU_TORCH)
    install(f"--editable={ROOT}{extras}")
    stamp.write_bytes(project)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if sys.version_info < (3, 11) or os.name != "posix":
        sys.exit("transom needs Python 3.11 or later, on Linux or macOS (on Windows, use WSL)")
    set_up("" if sys.argv[1] == "transom" else "[dev]")
    os.environ["PATH"] = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
    try:
        os.execvp(sys.argv[1], sys.argv[1:])
    except FileNotFoundError:
        sys.exit(f"there is no command named {sys.argv[1]}; try `python bootstrap.py transom --help`")
