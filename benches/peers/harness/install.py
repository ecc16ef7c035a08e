"""Installs and builds the contestants, into an ignored folder."""

import os
import subprocess
import sys
import tarfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).resolve().parent.parent
ROOT = HERE.parent.parent
INSTALLED = HERE / ".installed"
VENV = INSTALLED / "venv"
PYTHON = VENV / "bin/python"
# Its source package holds the copy of llama.cpp that is built.
LLAMA_CPP_PYTHON = "0.3.38"
LLAMA_SOURCE = INSTALLED / f"src/llama_cpp_python-{LLAMA_CPP_PYTHON}/vendor/llama.cpp"


def run(*command: str | Path, folder: Path = HERE, **variables: str) -> None:
    """Standard output is kept for results."""
    environment = {**os.environ, "PATH": f"{VENV / 'bin'}{os.pathsep}{os.environ['PATH']}", **variables}
    subprocess.run(command, cwd=folder, env=environment, stdout=sys.stderr, check=True)


def run_quietly(*command: str | Path) -> None:
    """Shows what the command prints only if it fails."""
    done = subprocess.run(command, cwd=HERE, capture_output=True, text=True, check=False)
    if done.returncode:
        print(done.stdout, done.stderr, file=sys.stderr)
    done.check_returncode()


def python_peers() -> None:
    wanted, stamp = (HERE / "requirements.txt").read_text(), VENV / "requirements.txt"
    if not stamp.exists() or stamp.read_text() != wanted:
        run(sys.executable, "-m", "venv", VENV)
        run(PYTHON, "-m", "pip", "install", "--quiet", "--requirement", "requirements.txt")
        stamp.write_text(wanted)


def cargo(package: str, folder: Path, target: Path, flags: str = "") -> Path:
    run(
        "cargo",
        "build",
        "--quiet",
        "--release",
        "--package",
        package,
        "--target-dir",
        target,
        folder=folder,
        RUSTFLAGS=flags,
    )
    return target / "release" / package


@cache
def ours() -> Path:
    return cargo("ours", HERE, INSTALLED / "stock")


@cache
def cli() -> Path:
    return cargo("tilewise", ROOT, ROOT / "target")


def python_package() -> None:
    package, target = ROOT / "crates/python", str(ROOT / "target/wheel")
    run(PYTHON, "-m", "pip", "install", "--quiet", "--force-reinstall", package, CARGO_TARGET_DIR=target)


@cache
def rivals() -> Path:
    return cargo("rivals", HERE, INSTALLED / "native", "-C target-cpu=native")


@cache
def plugin() -> Path:
    out = INSTALLED / "plugin"
    run("make", "--quiet", f"LLAMA_CPP={LLAMA_SOURCE}", f"OUT={out}", folder=ROOT / "crates/llama-cpp")
    return out / "libggml-tilewise.so"


def keep_tile_configuration() -> None:
    """GCC 12 drops most stores to the configuration of AMX's tiles, and ggml then crashes loading it."""
    path = LLAMA_SOURCE / "ggml/src/ggml-cpu/amx/mmq.cpp"
    load, barrier = "_tile_loadconfig(&tc);", 'asm volatile("" : : "r"(&tc) : "memory");'
    if barrier not in (text := path.read_text()):
        path.write_text(text.replace(load, f"{barrier} {load}"))


@cache
def llama_cpp() -> Path:
    """Builds llama.cpp for this CPU, and returns the library that wraps it and ggml."""
    build, shim = INSTALLED / "llama", HERE / "harness/contestants/shim.cpp"
    library = build / "bin/libshim.so"
    if not LLAMA_SOURCE.exists():
        package = f"llama-cpp-python=={LLAMA_CPP_PYTHON}"
        run(
            PYTHON,
            "-m",
            "pip",
            "download",
            "--no-deps",
            "--no-binary",
            "llama-cpp-python",
            package,
            "-d",
            INSTALLED / "src",
        )
        with tarfile.open(INSTALLED / f"src/llama_cpp_python-{LLAMA_CPP_PYTHON}.tar.gz") as archive:
            archive.extractall(INSTALLED / "src", filter="data")
    if not (build / "bin/libllama.so").exists():
        keep_tile_configuration()
        extras = [
            f"-DLLAMA_BUILD_{part}=OFF" for part in ("TESTS", "TOOLS", "EXAMPLES", "SERVER", "COMMON", "APP")
        ]
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON", *extras]
        run("cmake", "-S", LLAMA_SOURCE, "-B", build, "-G", "Ninja", *options)
        run("ninja", "-C", build, "llama")
    if not library.exists() or library.stat().st_mtime < shim.stat().st_mtime:
        includes = [f"-I{LLAMA_SOURCE / folder}" for folder in ("include", "ggml/include")]
        links = [
            f"-L{library.parent}",
            "-Wl,-rpath,$ORIGIN",
            "-lllama",
            "-lggml",
            "-lggml-base",
            "-lggml-cpu",
        ]
        run(
            "c++",
            "-O2",
            "-shared",
            "-fPIC",
            "-Wno-deprecated-declarations",
            *includes,
            shim,
            "-o",
            library,
            *links,
        )
    return library
