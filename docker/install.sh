#!/bin/bash
# Installs the wheel in the given folder, at the versions of the constraints.txt beside it, into the python3 on PATH.
# On CANN's images that is the Python that CANN's own packages are in. The Dockerfile explains the variables.
set -euo pipefail
install=(python3 -m pip install --constraint "$1/constraints.txt")
wheels=("$1"/*.whl)
read -ra packages <<<"${PACKAGES:-}"

if [[ -n ${TORCH_INDEX:-} ]]; then
    "${install[@]}" --no-deps --index-url "$TORCH_INDEX" torch
fi
"${install[@]}" "${wheels[0]}${EXTRAS:+[$EXTRAS]}" "${packages[@]}"
