#!/usr/bin/env bash
# Installs what is missing, then runs the mechplan command. Usage: scripts/mechplan.sh handoff
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
bash "$root/scripts/setup.sh"
exec "$root/.venv/bin/mechplan" "$@"
