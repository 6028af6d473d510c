#!/usr/bin/env bash
# Tests and times trl-ext on one GPU, without a network, in under ten minutes. `make gpu-kit` gathers what it needs.
# On a machine without a GPU it rehearses the same stages at a tiny size.
#
# Usage: [PYTHON=python3] bash tools/gpu.sh OUT_DIR [STAGE ...]
set -uo pipefail

stages="step update tests kernels memory"
usage() {
    echo "Usage: bash tools/gpu.sh OUT_DIR [STAGE ...]. The stages are: $stages." >&2
    exit 2
}
[ $# -ge 1 ] || usage
for name in "${@:2}"; do
    [[ " $stages " == *" $name "* ]] || usage
done
wanted=" install ${*:2} "
[ $# -gt 1 ] || wanted=" install $stages "

root=$(cd "$(dirname "$0")/.." && pwd)
if ! compgen -G "$root/.gpu-kit/*.whl" >/dev/null; then
    echo "There is no kit in $root/.gpu-kit. Run \`make gpu-kit\` where there is a network, and bring that folder." >&2
    exit 2
fi
mkdir -p "$1" && out=$(cd "$1" && pwd) || exit 2
scratch=$(mktemp -d) || exit 2
trap 'rm -rf "$scratch"' EXIT
python=${PYTHON:-python3}
cd "$root" || exit 2

# The code comes from this tree. The kit's own copy of the project gives it only its entry points.
export PYTHONPATH="$root$(printf ':%s' "$root"/plugins/*/):$scratch/site"
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 HF_HOME="$scratch/hub" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
unset TRL_EXT_KERNELS TRITON_INTERPRET

# The driver decides, not torch: a GPU that torch cannot see is a failure, and no reason to rehearse.
if compgen -G "/dev/nvidia[0-9]*" >/dev/null || nvidia-smi -L >/dev/null 2>&1; then
    title="on a GPU" options=() workers=$(($(nproc) < 14 ? $(nproc) : 14)) patience=1
    visible=${CUDA_VISIBLE_DEVICES:-0}
    export CUDA_VISIBLE_DEVICES=${visible%%,*}
else
    title="a REHEARSAL on the CPU, at a tiny size; its times mean nothing" options=(--rehearse) workers=1 patience=3
fi

say() {
    echo "$*" | tee -a "$out/summary.txt"
}

deadline=0 failed=0

# stage NAME SECONDS COMMAND...: time that earlier stages left over, or that they would have had, is added to SECONDS.
stage() {
    local name=$1 start=$SECONDS verdict status
    deadline=$((deadline + $2 * patience))
    shift 2
    [[ $wanted == *" $name "* ]] || return 0
    # An interrupt makes pytest report what it has, and Python show where it stood.
    timeout --signal INT --kill-after 5 $((deadline - start)) "$@" 2>&1 | tee -a "$out/$name.log"
    status=${PIPESTATUS[0]}
    case $status in
    0) verdict=passed ;;
    124 | 137) verdict="FAILED: out of time, or killed" ;;
    *) verdict="FAILED with status $status" ;;
    esac
    say "$name: $verdict, after $((SECONDS - start)) s"
    [ "$status" -eq 0 ] || failed=1
    return "$status"
}

say "$(date -u '+%F %T') trl-ext, $title"
stage install 30 "$python" -m pip install --quiet --no-index --no-deps --no-compile --no-cache-dir \
    --disable-pip-version-check --target "$scratch/site" .gpu-kit/*.whl || exit 1
# On an H100 each of this stage's nine steps takes about 11 s.
stage step 160 "$python" -m benchmarks.speed.gpu step "${options[@]}"
stage update 80 "$python" -m benchmarks.speed.gpu update "${options[@]}"
stage tests 170 "$python" -m pytest -p xdist.plugin -p no:cacheprovider -n "$workers" -v --tb short \
    --dist worksteal tests/distributed/test_{gpu_commands,gpu}.py tests/fast/test_attention.py \
    tests/kernels/test_triton.py tests/distributed/test_gpu_plugins.py
stage kernels 45 "$python" -m benchmarks.speed.gpu kernels "${options[@]}"
stage memory 95 "$python" -m benchmarks.speed.gpu memory "${options[@]}"
exit "$failed"
