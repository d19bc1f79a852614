"""A stand-in for cuda:0 that computes on the CPU, so that the package's CUDA branches and CUDA autocast run unpatched.

It refuses what CUDA refuses, counts what would make the host wait, rounds as TF32 does, and can run out of memory.
It has no real kernels, cuDNN, fused attention, NCCL, DDP or compiler, and draws from the CPU's generator.
`stand_in()` changes torch's global state for good: enter it in a process of its own.
"""

from tests.gpu.stand_in.device import gpu
from tests.gpu.stand_in.driver import stand_in, why_unavailable

__all__ = ["gpu", "stand_in", "why_unavailable"]
