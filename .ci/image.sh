#!/usr/bin/env bash
# Builds the Dockerfile without a Docker engine, on a stand-in for its base, and runs both levels in it.
# .ci/run calls this from the root of its copy, with a scratch folder.
set -euo pipefail
# shellcheck source=.ci/steps.sh
source .ci/steps.sh
work=$1/image
mkdir "$work"
debian_packages buildah debootstrap

buildah() {
    command buildah --root "$work/store" --runroot "$work/run" --storage-driver vfs "$@"
}

bootstrap() {
    rm -rf --one-file-system "$work/base"
    debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates,python-is-python3 \
        bookworm "$work/base" >/dev/null
}

heading "The base"
retry bootstrap
rm -r "$work"/base/var/cache/apt/archives
base=$(buildah from scratch)
buildah add --quiet "$base" "$work/base" /
buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$base"
buildah commit --quiet --rm "$base" localhost/base

heading "The image"
retry .venv/bin/pip download --quiet --no-deps --dest "$work/torch" torch
certificates=/etc/ssl/certs/ca-certificates.crt
retry buildah build --quiet --isolation chroot --pull-never --tag localhost/flowvel \
    --build-arg BASE=localhost/base --build-arg TORCH_SOURCE="--no-index --find-links /torch" \
    --volume "$work/torch:/torch:ro" --volume "$certificates:$certificates:ro" .
container=$(buildah from --pull-never localhost/flowvel)
megabytes=$(du --summarize --apparent-size --block-size=MB "$(buildah mount "$container")" | cut --fields=1)
echo "The image holds $megabytes."
[ "${megabytes%MB}" -lt 2000 ]

# A user with no name, no home and no network, who can write to nothing of the image but /tmp.
inside() {
    unshare --net buildah --root "$work/store" --runroot "$work/run" --storage-driver vfs \
        run --isolation chroot --user 4321:4321 --env NUMBA_DEBUG_CACHE=1 --env PYTHONUNBUFFERED=1 \
        --volume "$work/data:/data:ro" --volume "$work/out:/out" "$container" -- "$@"
}

heading "Both levels, inside"
install --directory --owner 4321 "$work/out"
if [ -d "$real_study" ]; then
    cp --recursive --dereference "$real_study" "$work/data"
else
    .venv/bin/flowvel-demo "$work/demo"
    mv "$work/demo/bids" "$work/data"
fi
chmod --recursive a+rX "$work/data"
# `buildah run` ignores the entry point.
entry_point=$(buildah inspect --format '{{index .OCIv1.Config.Entrypoint 0}}' "$container")
inside "$entry_point" /data /out participant | tee "$work/numba.log"
inside "$entry_point" /data /out group
expect_velocity "$work/out"
ls "$work"/out/{sub-*.html,group.html,group_runs.tsv}
if ! grep --quiet "data loaded" "$work/numba.log" || grep "saved" "$work/numba.log"; then
    echo "The kernel was not loaded from the image's cache."
    exit 1
fi
if inside pip freeze --exclude flowvel --exclude torch 2>/dev/null | grep -vixFf .ci/constraints.txt; then
    echo "warning: add these to .ci/constraints.txt."
fi
