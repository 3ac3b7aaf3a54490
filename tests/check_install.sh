#!/usr/bin/env bash
# A wheel and a git URL of the last commit each install into a new environment, and run the main job from elsewhere.
# The new environments borrow the dependencies that `make test` put in .venv, so that torch is not installed again.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$root/.venv/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
git clone --quiet "$root" clone
"$python" -m pip wheel --quiet --no-deps --wheel-dir dist ./clone

for source in dist/*.whl "git+file://$scratch/clone"; do
    "$python" -m venv --clear --without-pip env
    site_packages "$python" >"$(site_packages env/bin/python)/borrowed.pth"
    env/bin/python -m pip install --quiet "$source"
    flags=(--env-id Walker2d-v4 --total-timesteps 512 --model-steps 1 --eval-episodes 1)
    env/bin/vg-ppo-continuous "${flags[@]}" | grep '^evaluation: return'
    env/bin/python -m vg_ppo_continuous "${flags[@]}" | grep '^evaluation: return'
    env/bin/vg-sweep --scripts fma_pg_tabular --seeds 1 -- --num-iterations 2 | grep 'complete'
    env/bin/vg-curves runs/sweep | grep fma_pg_tabular
done
