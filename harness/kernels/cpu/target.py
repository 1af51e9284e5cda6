"""The vector registers of the processor that Numba compiles for."""

from llvmlite import binding
from numba import config

_PROBE = """
define <16 x float> @probe(<16 x float> %x) {
  %sum = fadd <16 x float> %x, %x
  ret <16 x float> %sum
}
"""


def detect_registers(cpu_name: str | None, cpu_features: str | None) -> tuple[int, int]:
    """The float32 lanes of a vector register, and the number of registers. None is the host's.

    A CPU name implies features that only LLVM knows, so this reads the code that it generates.
    """
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        binding.get_host_cpu_name() if cpu_name is None else cpu_name,
        binding.get_host_cpu_features().flatten() if cpu_features is None else cpu_features,
    )
    assembly = machine.emit_assembly(binding.parse_assembly(_PROBE))
    x86_registers = {"zmm": (16, 32), "ymm": (8, 16), "xmm": (4, 16)}
    neon_registers = 4, 32
    return next((x86_registers[name] for name in x86_registers if name in assembly), neon_registers)


# These two settings hold NUMBA_CPU_NAME and NUMBA_CPU_FEATURES.
VECTOR_LANES, REGISTER_COUNT = detect_registers(config.CPU_NAME, config.CPU_FEATURES)  # type: ignore[attr-defined]
HAS_AVX512 = VECTOR_LANES == 16
