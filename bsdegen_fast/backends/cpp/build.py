"""Compiles each unit of csrc/ at its first use. The interface is plain C, so it depends on no torch version."""

import ctypes
import hashlib
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from .toolchain import detect_toolchain
from .units import FLOAT64_SUFFIX, Unit, find_base_unit, find_unit

_UNIT_FILE = "unit.cpp"
_OBJECT_FILE = "unit.o"
_LIBRARY_FILE = "library.so"
_STATIC_LINK_FLAGS = ["-static-libstdc++", "-Wl,--exclude-libs,ALL"]
_DIGEST_LENGTH = 16  # hexadecimal digits
_MAX_CAUSE_LENGTH = 300  # characters of the compiler's error that a message quotes

# Without OpenMP, this points to the thread pool that all shared objects use; see csrc/threads.h.
_thread_pool_slot = ctypes.c_void_p()


class BuildError(RuntimeError):
    """The compiler or the linker failed. The message is one line, and a note holds their output."""


@cache
def print_notice(message: str) -> None:
    """Prints `message` to stderr, once per process."""
    print(f"bsdegen_fast: {message}", file=sys.stderr, flush=True)


@cache
def _read_sources(library: str) -> dict[str, bytes]:
    """Returns csrc/LIBRARY_* and the common headers, whose names have no underscore.

    They are read once, so that an upgrade of the package cannot change the entry points of a running process.
    """
    source_directory = Path(str(files("bsdegen_fast.csrc")))
    sources = {}
    for path in sorted(source_directory.iterdir()):
        if path.name.startswith(f"{library}_") or "_" not in path.name:
            sources[path.name] = path.read_bytes()
    return sources


def _compute_digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:_DIGEST_LENGTH]


def _generate_source(unit: Unit) -> str:
    """Returns the translation unit: the macros that select the entry points (see csrc/export.h), and the includes."""
    lines = [f"#define SELECT_{name} SELECTED" for name in unit.entry_points]
    if unit.entry_points[0].endswith(FLOAT64_SUFFIX):
        lines.append("#define MMD_FLOAT64")
    lines += [f'#include "{name}"' for name in _read_sources(unit.library) if name.endswith(".cpp")]
    return "\n".join(lines) + "\n"


def _run_compiler(command: list[str], directory: Path) -> None:
    result = subprocess.run(command, cwd=directory, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if result.returncode == 0:
        return
    output = result.stdout + result.stderr
    first_error = re.search(r".*\berror\b.*", output)
    error = BuildError(first_error[0] if first_error else f"the compiler exited with status {result.returncode}")
    error.add_note(output)
    raise error


def _link_object(command: list[str], directory: Path) -> Path:
    _run_compiler([*command, "-shared", _OBJECT_FILE, "-o", _LIBRARY_FILE], directory)
    return directory / _LIBRARY_FILE


def compile_unit(unit: Unit, command: list[str], directory: Path) -> Path:
    """Builds `unit` in `directory`, and returns the path of its shared object."""
    for name, contents in _read_sources(unit.library).items():
        (directory / name).write_bytes(contents)
    (directory / _UNIT_FILE).write_text(_generate_source(unit))
    _run_compiler([*command, "-c", _UNIT_FILE, "-o", _OBJECT_FILE], directory)
    return _link_object(command, directory)


def _compile_and_load(unit: Unit, directory: Path) -> tuple[ctypes.CDLL, Path]:
    command = detect_toolchain().command
    path = compile_unit(unit, command, directory)
    try:
        return ctypes.CDLL(str(path)), path
    except OSError:  # the compiler is newer than the libstdc++ that this process has loaded
        path = _link_object([*command, *_STATIC_LINK_FLAGS], directory)
        return ctypes.CDLL(str(path)), path


def _compute_cache_key(unit: Unit) -> str:
    command, macros = detect_toolchain()
    build_inputs = [*command, *sorted(macros.splitlines()), _generate_source(unit)]
    contents = b"\0".join([repr(build_inputs).encode(), *_read_sources(unit.library).values()])
    return f"{unit.entry_points[0]}-{_compute_digest(contents)}"


def _load_cached_unit(cache_directory: Path, cache_key: str) -> ctypes.CDLL | None:
    """A cached file's name ends in the digest of its contents, because loading a truncated file raises SIGBUS."""
    for path in cache_directory.glob(f"{cache_key}-*.so"):
        with suppress(OSError):
            if path.stem.endswith(_compute_digest(path.read_bytes())):
                return ctypes.CDLL(str(path))
    return None


def _build_into_cache(unit: Unit, cache_directory: Path, cache_key: str) -> ctypes.CDLL:
    """Builds in a private directory and renames the result atomically, so concurrent or killed builds need no lock."""
    cache_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_directory) as build_directory:
        shared_object, path = _compile_and_load(unit, Path(build_directory))
        digest = _compute_digest(path.read_bytes())
        path.replace(cache_directory / f"{cache_key}-{digest}.so")
    return shared_object


def _build_unit(unit: Unit, cache_directory: Path, cache_key: str) -> ctypes.CDLL:
    """Builds into the cache or, if that fails, as on a read-only or full disk, for this process alone."""
    with suppress(BuildError, OSError):
        return _build_into_cache(unit, cache_directory, cache_key)
    with tempfile.TemporaryDirectory() as build_directory:
        shared_object, _ = _compile_and_load(unit, Path(build_directory))
    return shared_object


@cache
def load_unit(unit: Unit) -> ctypes.CDLL:
    """Loads `unit` from the user's cache, building it first if needed."""
    from platformdirs import user_cache_path

    cache_directory = user_cache_path("bsdegen-fast") / "kernels"
    cache_key = _compute_cache_key(unit)
    shared_object = _load_cached_unit(cache_directory, cache_key)
    if shared_object is None:
        if unit == find_base_unit(unit.library):
            print_notice(f"compiling each {unit.library} kernel for this processor, once, at its first use")
        shared_object = _build_unit(unit, cache_directory, cache_key)
    if hasattr(shared_object, "set_thread_pool_slot"):
        shared_object.set_thread_pool_slot(ctypes.byref(_thread_pool_slot))
    return shared_object


def _describe_failure(subject: str, error: Exception) -> str:
    compiler = detect_toolchain().command[0]
    cause = str(error)[:_MAX_CAUSE_LENGTH]
    return f"{subject} could not be built with {compiler!r} (set CXX for another): {cause}"


def load_entry_point(library: str, name: str) -> Any:
    """Returns the C function `name` of `library`, building it first if needed."""
    try:
        return load_unit(find_unit(library, name))[name]
    except (BuildError, OSError) as error:
        raise BuildError(f"{_describe_failure(name, error)}; backend='torch' needs no compiler") from error


@cache
def has_function(library: str, name: str) -> bool:
    """Whether `library` has the optional entry point `name`, which needs instructions that a processor may lack."""
    return hasattr(load_unit(find_base_unit(library)), f"has_{name}")


@cache
def _get_build_failure(unit: Unit) -> str | None:
    """Builds and loads `unit`, and returns why that failed, or None. A failed build is not repeated."""
    try:
        load_unit(unit)
    except (BuildError, OSError) as error:
        return _describe_failure(f"the {unit.library} kernels", error)
    return None


def get_unavailable_reason(library: str, entry_points: tuple[str, ...] = ()) -> str | None:
    """Builds and loads the base unit of `library` and those of `entry_points`. Returns why one failed, or None."""
    if sys.platform == "win32":
        return "the C++ kernels need Linux or macOS"
    command, macros = detect_toolchain()
    if not macros:
        return f"no C++ compiler was found (tried {command[0]!r}; set CXX)"
    requested_units = [find_unit(library, name) for name in entry_points]
    for unit in [find_base_unit(library), *requested_units]:
        failure = _get_build_failure(unit)
        if failure is not None:
            return failure
    return None
