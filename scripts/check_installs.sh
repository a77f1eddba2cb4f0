#!/usr/bin/env bash
# Installs the last commit as a wheel, as an sdist and by its git URL, each into a new virtual environment,
# and has each answer a prompt over two shards, away from the checkout.
#   check_installs.sh PYTHON MODEL
set -euo pipefail
python=${1:?give the Python to install for}
model=${2:?give a model}
[[ ! -e $model ]] || model=$(realpath "$model")
root=$(cd "$(dirname "$0")/.." && pwd)
commit=$(git -C "$root" rev-parse HEAD)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH
# All three builds then look alike to ccache, if it is in use.
export TMPDIR=$work CCACHE_BASEDIR=$work

"$python" -m venv "$work/builder"
"$work/builder/bin/pip" install --quiet build
git -C "$root" archive --prefix=source/ "$commit" | tar -x -C "$work"
"$work/builder/bin/python" -m build --outdir "$work/dist" "$work/source" >"$work/build.log" 2>&1 ||
  { tail -n 40 "$work/build.log" >&2; exit 1; }
rm -r "$work/source"

check() {  # NAME URL
  local venv=$work/$1 answer
  "$python" -m venv "$venv"
  "$root/scripts/install_torch.sh" "$venv/bin/python" cpu --no-compile
  "$venv/bin/pip" install --quiet --no-compile "layerline[shard] @ $2"
  cd "$work"
  # A shard would do without its kernels, slowly.
  "$venv/bin/python" -c 'import layerline_shard.backends._native'
  "$venv/bin/kubectl-layerline" --help >/dev/null
  answer=$("$venv/bin/layerline" run "$model" --shards 2 -p "What is the capital of France?" -n 12 --temperature 0)
  [[ $answer == *Paris* ]] || { echo "The $1 answered: $answer" >&2; exit 1; }
  echo "== the $1 works: $answer"
  cd "$OLDPWD"
  rm -r "$venv"
}

check wheel "file://$(echo "$work"/dist/*.whl)"
check sdist "file://$(echo "$work"/dist/*.tar.gz)"
# Older pips take no URL without a host.
check repository "git+file://localhost${root// /%20}@$commit"
