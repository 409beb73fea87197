#!/bin/bash
# Installs the wheel in the given folder, at the versions of the constraints.txt beside it, into the python3 on PATH.
# On CANN's images that is the Python that CANN's own packages are in. The Dockerfile explains the variables.
set -euo pipefail
wheels=("$1"/*.whl)
read -ra packages <<<"${PACKAGES:-}"

suited=${TORCH_NPU:-$(sed -n 's/^torch==//p' "$1/constraints.txt")}
constraints=$(mktemp)
grep -Ev '^torch(-npu)?==' "$1/constraints.txt" >"$constraints"
echo "torch==${TORCH:-${suited%.post*}}" >>"$constraints" # torch_npu 2.9.0.post2 is for torch 2.9.0
install=(python3 -m pip install --constraint "$constraints")
if [[ -n ${TORCH_NPU:-} ]]; then
    packages+=("torch-npu==$TORCH_NPU" attrs decorator) # CANN's operator compiler imports the last two
fi

if [[ -n ${TORCH_INDEX:-} ]]; then
    "${install[@]}" --no-deps --index-url "$TORCH_INDEX" torch
fi
"${install[@]}" "${wheels[0]}${EXTRAS:+[$EXTRAS]}" "${packages[@]}"
rm "$constraints"
