"""Compilation of LLVM IR to callable machine code, with a checksummed on-disk cache."""

import contextlib
import ctypes
import hashlib
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from hybridc.backends.event.llvm.function import Signature
from hybridc.errors import HybridcError
from hybridc.files import get_cache_directory, write_atomically

MAX_CACHE_FILES = 2000  # about 50 kB each; a search creates three per architecture
CHECKSUM_BYTES = 32
_X86_LEVEL_FEATURES = {"x86-64": "sse2", "x86-64-v2": "sse4.2", "x86-64-v3": "avx2"}
_LLVM_LOCK = threading.Lock()

type Kernel = Callable[..., int]
"""A compiled function. It takes addresses and integers, by position or keyword, each 0 by default."""

type ModuleBuilder = Callable[[ir.Module], object]
"""Adds functions to an empty module."""


@dataclass(frozen=True)
class Target:
    """An LLVM target triple, CPU name and feature string."""

    triple: str
    cpu: str
    features: str

    @property
    def lane_count(self) -> int:
        """The number of floats in a vector. NEON executes eight lanes as two halves."""
        return 16 if "+avx512f" in self.features else 8

    @property
    def has_byte_compress(self) -> bool:
        """Whether a single instruction packs the masked bytes of a vector."""
        return "+avx512vbmi2" in self.features

    @property
    def has_avx2(self) -> bool:
        return "+avx2" in self.features or self.cpu == "x86-64-v3"

    def create_machine(self, *, ahead_of_time: bool = False) -> llvm.TargetMachine:
        """Create the LLVM target machine.

        Args:
            ahead_of_time: Generate position-independent code for a linker, instead of code for this process.
        """
        if ahead_of_time:
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        options = {"reloc": "pic", "codemodel": "small"} if ahead_of_time else {"jit": True}
        return llvm.Target.from_triple(self.triple).create_target_machine(self.cpu, self.features, opt=2, **options)


def get_host_target() -> Target:
    """Return the target of the host CPU, or the x86-64 level that the variable HYBRIDC_CPU specifies.

    Raises:
        HybridcError: If the host CPU does not support that level.
    """
    with _LLVM_LOCK:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
        level = os.environ.get("HYBRIDC_CPU")
        if not level:
            return Target(triple, llvm.get_host_cpu_name(), features.flatten())
    supported_levels = [name for name, feature in _X86_LEVEL_FEATURES.items() if features.get(feature)]
    if level not in supported_levels:
        raise HybridcError(
            f"HYBRIDC_CPU={level} is unsupported on this CPU; expected one of {supported_levels}. "
            "Unset it to compile for the host CPU."
        )
    return Target(triple, level, "")


class JitLibrary:
    """Loaded machine code, which stays valid while this object or any of its kernels is referenced.

    Args:
        target: The CPU to compile for.
        cache_key: Identifies everything that affects the output of `build_module`, except hybridc's source code.
        build_module: Generates the IR on a cache miss.
    """

    def __init__(self, target: Target, cache_key: str, build_module: ModuleBuilder) -> None:
        digest = hashlib.sha256(repr((_compute_source_digest(), target, cache_key)).encode()).hexdigest()[:32]
        path = get_cache_directory("kernels") / f"{digest}.o"
        with _LLVM_LOCK:
            object_code = _read_cache_file(path)
            if object_code is None:
                object_code = _compile_module(target, build_module)
                _write_cache_file(path, object_code)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.create_machine())
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
            self._engine.finalize_object()

    def get_kernel(self, name: str, signature: Signature) -> Kernel:
        """Return a callable for a compiled function. It releases the GIL while it runs.

        Args:
            name: The function's symbol name.
            signature: The signature with which the function was built.
        """
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * len(signature))
        function = prototype(self._engine.get_function_address(name))
        vars(function)["library"] = self  # keeps the machine code alive
        # A generated lambda is the fastest way to map keyword arguments to positions.
        parameter_names = ", ".join(signature)
        return eval(f"lambda {'=0, '.join(signature)}=0: function({parameter_names})", {"function": function})


def compile_object_file(target: Target, build_module: ModuleBuilder) -> bytes:
    """Return the contents of an object file for a linker.

    Args:
        target: The CPU to compile for, which may differ from the host's.
        build_module: Generates the IR.
    """
    with _LLVM_LOCK:
        return _compile_module(target, build_module, ahead_of_time=True)


@cache
def _compute_source_digest() -> str:
    """Hash the llvmlite version and the source of every package that affects the generated code."""
    package_root = Path(__file__).parents[3]
    packages = ("formulas", "neurons", "graph", "backends")
    paths = sorted(path for package in packages for path in (package_root / package).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths)) + llvmlite.__version__.encode()).hexdigest()


def _compile_module(target: Target, build_module: ModuleBuilder, *, ahead_of_time: bool = False) -> bytes:
    ir_module = ir.Module()
    ir_module.triple = target.triple
    build_module(ir_module)
    machine = target.create_machine(ahead_of_time=ahead_of_time)
    ir_module.data_layout = str(machine.target_data)
    module = llvm.parse_assembly(str(ir_module))
    module.verify()
    # The generated IR is already vectorized and unrolled, so it needs only cleanup passes.
    pass_builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    pass_manager = llvm.create_new_module_pass_manager()
    pass_manager.add_sroa_pass()
    pass_manager.add_instruction_combine_pass()
    pass_manager.add_simplify_cfg_pass()
    pass_manager.add_loop_rotate_pass()
    pass_manager.run(module, pass_builder)
    return machine.emit_object(module)


def _compute_checksum(path: Path, object_code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + object_code).digest()


def _read_cache_file(path: Path) -> bytes | None:
    """Return the cached object code, or None if it is unreadable or corrupt. LLVM does not detect corruption."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, object_code = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
    return object_code if checksum == _compute_checksum(path, object_code) else None


def _write_cache_file(path: Path, object_code: bytes) -> None:
    """Store object code, and evict the oldest files if there are more than MAX_CACHE_FILES."""
    # A failed write only means that the next process compiles again.
    with contextlib.suppress(OSError):
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(_compute_checksum(path, object_code) + object_code)
        cache_files = list(path.parent.glob("*.o"))
        if len(cache_files) > MAX_CACHE_FILES:
            for old_file in sorted(cache_files, key=lambda file: file.stat().st_mtime)[: MAX_CACHE_FILES // 10]:
                old_file.unlink()
