# shellcheck shell=bash
# The steps that .ci/run and .ci/image.sh share.

# shellcheck disable=SC2034
real_study=${FLOWVEL_TEST_DATA:-/nonexistent}/data/studyforrest

heading() {
    printf '\n== %s (at %d s)\n' "$1" "$SECONDS"
}

# For steps that download.
retry() {
    "$@" || { sleep 10 && "$@"; } || { sleep 60 && "$@"; }
}

# torch comes first and by its exact version, or a dependency on it could bring a CUDA build of several GB.
pip_environment() {
    python3 -m venv "$1"
    retry "$1/bin/pip" install --quiet torch==2.13.0
}

debian_packages() {
    [ "$(dpkg-query --show --showformat='${db:Status-Status}\n' "$@" 2>&1 | sort -u)" != installed ] || return 0
    # An unrelated source that is down must not stop the rest.
    apt-get update -qq || true
    DEBIAN_FRONTEND=noninteractive retry \
        apt-get -o DPkg::Lock::Timeout=300 install -qq --no-install-recommends "$@" >/dev/null
}

expect_velocity() {
    grep --with-filename '"Status": "velocity"' "$1"/sub-*/func/*_desc-flowvel_report.json
}
