"""The small Llama on the NPU, with planted faults: python -m tests.substitution.on_rig FRAMEWORK FOLDER"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

import checker

prepare = import_module(f"tests.ascend.llama_{sys.argv[1]}").prepare
plant = Path(os.environ["RIG_FAULTS"]).write_text


model, _, step = prepare()
found = {}


def effects(*suspects):
    return [[x.api, x.matters, x.gradients] for x in checker.impact(step, model, suspects, out=sys.argv[2])]


found["right kernels"] = effects()
plant("Silu:wrong")
found["a wrong kernel"] = effects("*rms_norm", "*silu")
plant("Silu:fault SwiGluGrad:fault")  # either would end the process's use of the device
with checker.substitute("silu", "*swiglu"):
    found["losses"] = [step() for _ in range(3)]
print(json.dumps(found))
