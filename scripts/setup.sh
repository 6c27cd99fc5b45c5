#!/usr/bin/env bash
# Makes .venv with the tested versions, once. Usage: scripts/setup.sh [EXTRA]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
extra=${1:-all}
stamp="$root/.venv/installed-$extra-$(cat "$root"/{pyproject.toml,constraints.txt,lowest.txt} | cksum | cut -d' ' -f1)"
[ -e "$stamp" ] && exit 0

python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "mechplan needs Python 3.11 or later, and $python is $("$python" --version). Set PYTHON to a newer one." >&2
    exit 2
fi
echo "Installing mechplan into $root/.venv; this happens once and takes a few minutes." >&2
"$python" -m venv "$root/.venv"
install() { "$root/.venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@" >&2; }
if [ "$extra" = dev ]; then
    # Colab's versions, and the older TransformerLens, which has HookedTransformer, go beside the newer ones.
    rm -rf "$root/.venv/lowest"
    # Outside a folder of this name, a run's identity would take them for the user's own code.
    install --no-deps --target "$root/.venv/lowest/site-packages" --requirement "$root/lowest.txt" &
    lowest=$!
fi
# First and alone, so that nothing else chooses another build of it.
install "$(grep '^torch==' "$root/constraints.txt")"
install --constraint "$root/constraints.txt" --editable "$root[$extra]"
if [ "$extra" = dev ]; then
    wait "$lowest"
    # Only its autoencoders are tested, and they need little of what it asks for.
    install --no-deps sae-lens==6.60.9 simple-parsing docstring-parser tenacity python-dotenv
    touch "${stamp/installed-dev/installed-all}"
fi
touch "$stamp"
