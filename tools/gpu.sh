#!/usr/bin/env bash
# Measures trl-ext on one GPU, without a network, in under ten minutes, and prints each target with its figure.
# `make gpu-kit` gathers what it needs. On a machine without a GPU it rehearses the same stages at a tiny size.
# OUT_DIR gets table.md, figures.jsonl and log.txt. `bash tools/gpu.sh OUT_DIR --help` lists the stages.
set -uo pipefail

if [[ $# -eq 0 || $1 == -* ]]; then
    echo "Usage: [PYTHON=python3] bash tools/gpu.sh OUT_DIR [--help] [--seconds N] [STAGE ...]" >&2
    exit 2
fi
root=$(cd "$(dirname "$0")/.." && pwd)
if ! compgen -G "$root/.gpu-kit/*.whl" >/dev/null; then
    echo "There is no kit in $root/.gpu-kit. Run \`make gpu-kit\` where there is a network, and bring that folder." >&2
    exit 2
fi
mkdir -p "$1" && out=$(cd "$1" && pwd) || exit 2
scratch=$(mktemp -d) || exit 2
trap 'rm -rf "$scratch"' EXIT
cd "$root" || exit 2

# The code comes from this tree. The kit's own copy of the project gives it only its entry points.
export PYTHONPATH="$root$(printf ':%s' "$root"/plugins/*/):$scratch/site"
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 HF_HOME="$scratch/hub" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
export TORCHINDUCTOR_CACHE_DIR="$scratch/inductor" TRITON_CACHE_DIR="$scratch/triton" TRL_EXPERIMENTAL_SILENCE=1
unset TRL_EXT_KERNELS TRITON_INTERPRET

# The driver decides, not torch: a GPU that torch cannot see is a failure, and no reason to rehearse.
options=(--out "$out" --install-in "$scratch/site")
if compgen -G "/dev/nvidia[0-9]*" >/dev/null || nvidia-smi -L >/dev/null 2>&1; then
    visible=${CUDA_VISIBLE_DEVICES:-0}
    export CUDA_VISIBLE_DEVICES=${visible%%,*}
else
    options+=(--rehearse --seconds 1800)
fi

# tee outlasts an interrupt, so that the table is still shown.
"${PYTHON:-python3}" -m benchmarks.speed.gpu "${options[@]}" "${@:2}" 2>&1 | (trap '' INT TERM && tee -a "$out/log.txt")
