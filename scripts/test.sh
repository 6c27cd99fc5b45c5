#!/usr/bin/env bash
# Installs what is missing, then runs the linters and the tests. Usage: scripts/test.sh [--slow]
# --slow adds real models, organisms, notebooks, a browser and a local server.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/setup.sh dev
export PATH="$PWD/.venv/bin:$PATH"

# Processes with one thread each get through the many small tests sooner than one with several.
export OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

ruff check .
ruff format --check .
lint-imports --no-logo >/dev/null || lint-imports --no-logo
mypy &
types=$!

if [[ " $* " == *" --slow "* ]]; then
    # Trained first, or two processes would train the same one.
    printf '%s\n' reasoner reasoner-inert rhyme-handoff rhyme-direct |
        TQDM_DISABLE=1 xargs -n 1 -P 2 python -c 'import sys, mechplan.organisms as o; o.folder(sys.argv[1])'
fi
wait "$types"

lowest="$PWD/.venv/lowest/site-packages"
# This installs nothing. It fails unless those versions are the ones that Python finds.
PYTHONPATH="$lowest" pip install --quiet --dry-run --no-index --no-deps --disable-pip-version-check -r lowest.txt

# The newest versions run beside the rest. That is quicker than sharing out each suite: each loads its models once.
log=$(mktemp)
set -m  # a process group of its own, so that the servers that it starts stop with it
pytest -q --durations 15 --ignore tests/test_notebooks.py --ignore tests/organisms "$@" </dev/null >"$log" 2>&1 &
newest=$!
set +m
finish() {
    for job in $(jobs -pr); do kill -- "-$job" || true; done
    echo "The newest versions"
    cat "$log"
    rm -f "$log"
}
trap finish EXIT
failed=0

echo "The lowest versions: Colab's, with TransformerLens 3.9"
# The newer huggingface_hub announces a pytest plugin, which the older one lacks.
# Of the slow tests, only the notebooks and those of a HookedTransformer run here.
PYTHONPATH="$lowest" pytest -q -p no:huggingface_hub \
    -k "not slow or test_notebooks or hooked or folded_weights" "$@" || failed=1

echo "The pretend GPU, which needs a process of its own"
pytest -q tests/gpu "$@" || failed=1

echo "The organisms, on the newest versions"  # here, so that both cores finish together
pytest -q tests/organisms "$@" || failed=1

wait "$newest" || failed=1
exit "$failed"
