"""Compile a .tflite model for SM8650 with Google's own plugin: compile_litert.py MODEL OUTPUT."""

import os
import subprocess
import sys
from pathlib import Path

import ai_edge_litert

package = Path(ai_edge_litert.__file__).parent
# The plugin names this library, which the QNN wheel lacks, and uses nothing of it.
subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", "libQnnLpai.so"], check=True)
os.environ["LD_LIBRARY_PATH"] += f":{os.getcwd()}:{package}"
model, output = sys.argv[1:]
flags = ["--cmd=apply", f"--model={model}", f"--o={output}", "--soc_manufacturer=Qualcomm", "--soc_model=SM8650"]
subprocess.run([package / "tools/apply_plugin_main", *flags, f"--libs={package}/vendors/qualcomm/compiler"], check=True)
