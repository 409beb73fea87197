#!/bin/bash
# Runs the given command in CANN's environment, where the image has one.
ascend=${ASCEND_ROOT:-/usr/local/Ascend}
command=("$@")
set -- # a sourced script would take the command for its own options

if [[ -f $ascend/ascend-toolkit/set_env.sh ]]; then
    for script in "$ascend"/{ascend-toolkit,cann-*/share/info/ascendnpu-ir/bin,nnal/atb}/set_env.sh; do
        # shellcheck source=/dev/null
        [[ ! -f $script ]] || source "$script"
    done
    # Without its device nodes the container would look like a host with no NPU, and `auto` would test the CPU.
    export APICHECK_DEVICE=${APICHECK_DEVICE:-npu}
fi
exec "${command[@]}"
