"""Runs another benchmark as on an older processor, with AVX2 alone. Stock is held to that too.

python -m benchmarks.without_vnni benchmarks.fast_speed first PHOTOS
"""

import os
import runpy
import sys

from mmdecode import compat

if __name__ == "__main__":
    # Before torch is imported, which reads these once.
    os.environ.update(ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2")
    compat.cpu_has_vnni = compat.cpu_has_avx_vnni = compat.cpu_has_bfloat16 = lambda: False
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
