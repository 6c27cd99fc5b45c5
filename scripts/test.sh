#!/usr/bin/env bash
# Installs what is missing, then runs the linters and the tests. Usage: scripts/test.sh [--slow]
# --slow adds real models, organisms, notebooks, a browser and a local server.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/setup.sh dev
export PATH="$PWD/.venv/bin:$PATH"

# Two workers with one thread each get through the many small tests sooner than one with two.
export OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

ruff check .
ruff format --check .
lint-imports --no-logo >/dev/null || lint-imports --no-logo
mypy &
types=$!

if [[ " $* " == *" --slow "* ]]; then
    # Trained first, or both workers would train the same one.
    printf '%s\n' reasoner reasoner-inert rhyme-handoff rhyme-direct |
        TQDM_DISABLE=1 xargs -n 1 -P 2 python -c 'import sys, mechplan.organisms as o; o.folder(sys.argv[1])'
fi
wait "$types"

# The pretend GPU needs a process of its own. It runs meanwhile, so that no core waits for the last notebook.
gpu_log=$(mktemp)
pytest -q tests/gpu "$@" >"$gpu_log" 2>&1 &
gpu=$!
trap 'kill "$gpu" 2>/dev/null || true; rm -f "$gpu_log"' EXIT

echo "The lowest versions: Colab's, with TransformerLens 3.9"
lowest="$PWD/.venv/lowest/site-packages"
# This installs nothing. It fails unless those versions are the ones that Python finds.
PYTHONPATH="$lowest" pip install --quiet --dry-run --no-index --no-deps --disable-pip-version-check -r lowest.txt
# The newer huggingface_hub announces a pytest plugin, which the older one lacks.
# Of the slow tests, only the notebooks and those of a HookedTransformer run here.
PYTHONPATH="$lowest" pytest -q -n 2 --dist worksteal -p no:huggingface_hub \
    -k "not slow or test_notebooks or hooked or folded_weights" "$@"

echo "The pretend GPU"
wait "$gpu" || { cat "$gpu_log"; exit 1; }
tail -n 1 "$gpu_log"

echo "The newest versions"
pytest -q -n 2 --dist worksteal --durations 15 --ignore tests/test_notebooks.py "$@"
